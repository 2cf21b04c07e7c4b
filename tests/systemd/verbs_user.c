// A program that knows nothing of rdmad, for the cases that no packaged tool shows.
//
//   verbs_user loop COUNT    fails to register 1 MiB, that many times
//   verbs_user threads       makes a QP on a thread that stays and on one that ends, and waits for its input to end
//   verbs_user tries         fails to make a QP as libfabric does on purpose, and then one that is too deep
//   verbs_user srq           fails to make an SRQ that is too deep
//   verbs_user time COUNT    for each line of input, prints the µs to make a QP, and to register 64 KiB and 1 MiB
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static char memory[1 << 20];

static struct ibv_qp *make_qp(void)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq, .recv_cq = cq, .cap = {16, 48, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
	if (!qp)
		exit(1);
	return qp;
}

static void *on_thread(void *stays)
{
	make_qp();
	if (stays)
		pause();
	return NULL;
}

static double now_us(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static double registration_us(size_t bytes)
{
	double start = now_us();
	struct ibv_mr *region = ibv_reg_mr(pd, memory, bytes, IBV_ACCESS_LOCAL_WRITE);
	double end = now_us();
	if (!region || ibv_dereg_mr(region))
		exit(1);
	return end - start;
}

static void time_calls(long count)
{
	double qp_us = 0, small_us = 0, large_us = 0;
	for (long done = 0; done < count; done++) {
		double start = now_us();
		struct ibv_qp *qp = make_qp();
		qp_us += now_us() - start;
		small_us += registration_us(64 << 10);
		large_us += registration_us(sizeof(memory));
		if (ibv_destroy_qp(qp))
			exit(1);
	}
	printf("%f %f %f\n", qp_us / (double)count, small_us / (double)count, large_us / (double)count);
	(void)fflush(stdout);
}

int main(int argc, char **argv)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	long count = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
	pthread_t staying, ending;

	pd = ibv_alloc_pd(context);
	cq = ibv_create_cq(context, 64, NULL, NULL, 0);
	if (!strcmp(argv[1], "loop")) {
		prctl(PR_SET_NAME, "a \"b\"\n\xc3\xa9\xff\x1b[m");
		while (count--)
			if (ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE))
				return 1;
	} else if (!strcmp(argv[1], "threads")) {
		pthread_create(&staying, NULL, on_thread, memory);
		pthread_create(&ending, NULL, on_thread, NULL);
		pthread_join(ending, NULL);
		(void)getchar();
	} else if (!strcmp(argv[1], "tries")) {
		struct ibv_qp_init_attr wanted = {
			.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 4096}, .qp_type = IBV_QPT_RC};
		ibv_create_qp(pd, &wanted);
		wanted.cap = (struct ibv_qp_cap){1 << 21, 1, 1, 1, 0};
		return !ibv_create_qp(pd, &wanted);
	} else if (!strcmp(argv[1], "srq")) {
		return !ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1 << 21, .max_sge = 1}});
	} else {
		while (getchar() != EOF)
			time_calls(count);
	}
	return 0;
}
