// A program that knows nothing of rdmad, for the cases that no packaged tool shows.
//
//   verbs_user loop COUNT    fails to register 1 MiB, that many times
//   verbs_user threads       makes a QP on a thread that stays and on one that ends, and waits for its input to end
//   verbs_user tries         fails to make a QP as libfabric does on purpose, and then one that is too deep
//   verbs_user fills         registers 1 MiB until that fails
//   verbs_user srq           fails to make an SRQ that is too deep
//   verbs_user failures      fails in each kind of call that is decoded, with the figures of tests/root/test_uverbs.py
//   verbs_user time COUNT    for each line of input, prints the µs to make a QP, and to register 64 KiB and 1 MiB
#include <arpa/inet.h>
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
#define REGION_BYTES (1 << 20)
static _Alignas(4096) char memory[REGION_BYTES + 4096];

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
		large_us += registration_us(REGION_BYTES);
		if (ibv_destroy_qp(qp))
			exit(1);
	}
	printf("%f %f %f\n", qp_us / (double)count, small_us / (double)count, large_us / (double)count);
	(void)fflush(stdout);
}

static void fail_in_each_call(struct ibv_context *context)
{
	struct ibv_qp_cap cap = {2000001, 2000002, 3, 4, 55};
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	struct ibv_ah_attr path = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 77, .hop_limit = 64}};
	struct ibv_qp *qp = make_qp();
	void *unmapped = (void *)0x1100; // NOLINT(performance-no-int-to-ptr)

	ibv_reg_mr(pd, unmapped, 12345, IBV_ACCESS_LOCAL_WRITE);
	ibv_create_cq(context, 40001, NULL, NULL, 0);
	ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 40002});
	ibv_resize_cq(cq, 40003);
	ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = IBV_QPT_RC});
	cap.max_send_wr += 10;
	ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){.send_cq = cq,
								.recv_cq = cq,
								.cap = cap,
								.qp_type = IBV_QPT_RC,
								.comp_mask = IBV_QP_INIT_ATTR_PD |
									     IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
								.pd = pd,
								.send_ops_flags = IBV_QP_EX_WITH_SEND});
	ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 2000003, .max_sge = 2}});
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
	inet_pton(AF_INET6, "::ffff:192.0.2.9", &path.grh.dgid);
	attr = (struct ibv_qp_attr){
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = 99, .ah_attr = path};
	ibv_modify_qp(qp, &attr,
		      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	ibv_create_ah(pd, &path);
	attr.ah_attr.grh.sgid_index = 1;
	attr.timeout = 17;
	attr.retry_cnt = 5;
	ibv_modify_qp(qp, &attr,
		      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	attr.qp_state = IBV_QPS_RTS;
	ibv_modify_qp(qp, &attr,
		      IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
			      IBV_QP_MAX_QP_RD_ATOMIC);
	attr.qp_state = IBV_QPS_ERR;
	ibv_modify_qp(qp, &attr, IBV_QP_STATE);
	ibv_destroy_cq(cq);
	ibv_dealloc_pd(pd);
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
			if (ibv_reg_mr(pd, memory, REGION_BYTES, IBV_ACCESS_LOCAL_WRITE))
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
	} else if (!strcmp(argv[1], "failures")) {
		fail_in_each_call(context);
	} else if (!strcmp(argv[1], "fills")) {
		while (ibv_reg_mr(pd, memory + 1, REGION_BYTES, IBV_ACCESS_LOCAL_WRITE))
			continue;
	} else if (!strcmp(argv[1], "srq")) {
		return !ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1 << 21, .max_sge = 1}});
	} else {
		while (getchar() != EOF)
			time_calls(count);
	}
	return 0;
}
