// A program that knows nothing of rdmad, for the cases that no packaged tool shows.
//
//   verbs_user loop COUNT    fails to register 1 MiB, that many times
//   verbs_user threads       makes a QP on a thread that stays and on one that ends, and waits for its input to end
//   verbs_user time COUNT    prints the microseconds that a QP and a registration of 64 KiB take to make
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
	struct ibv_qp_init_attr wanted = {.send_cq = cq, .recv_cq = cq, .cap = {16, 48, 1, 1, 0}, .qp_type = IBV_QPT_RC};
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

static void time_calls(long count)
{
	double qp_us = 0, region_us = 0;
	for (long done = 0; done < count; done++) {
		double start = now_us();
		struct ibv_qp *qp = make_qp();
		double between = now_us();
		struct ibv_mr *region = ibv_reg_mr(pd, memory, 64 << 10, IBV_ACCESS_LOCAL_WRITE);
		region_us += now_us() - between;
		qp_us += between - start;
		if (!region || ibv_dereg_mr(region) || ibv_destroy_qp(qp))
			exit(1);
	}
	printf("%f %f\n", qp_us / (double)count, region_us / (double)count);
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
		getchar();
	} else {
		time_calls(count);
	}
	return 0;
}
