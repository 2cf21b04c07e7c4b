#include "pair.h"

#include <poll.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

struct ibv_context *context;
struct ibv_pd *pd;
uint8_t rnr_retry = 7;
static struct ibv_ah_attr address = {.is_global = 1, .port_num = 1, .grh.hop_limit = 1};

_Noreturn void give_up(const char *condition, const char *file, int line)
{
	(void)fprintf(stderr, "%s:%d: %s is false (%s)\n", file, line, condition, strerror(errno));
	(void)fflush(stdout);
	_exit(1);
}

void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL), **device = devices;
	const char *name = getenv("TEST_DEVICE"), *gid = getenv("TEST_GID");
	struct ibv_port_attr port;

	while (*device && name && strcmp(ibv_get_device_name(*device), name) != 0)
		device++;
	CHECK(*device);
	context = ibv_open_device(*device);
	CHECK(context);
	ibv_free_device_list(devices);
	pd = ibv_alloc_pd(context);
	CHECK(pd);
	address.grh.sgid_index = gid ? (uint8_t)strtol(gid, NULL, 10) : 1;
	CHECK(!ibv_query_port(context, 1, &port) &&
	      !ibv_query_gid(context, 1, address.grh.sgid_index, &address.grh.dgid));
	address.dlid = port.lid;
}

struct ibv_cq *make_cq(int entries, struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq = ibv_create_cq(context, entries, NULL, channel, 0);

	CHECK(cq);
	return cq;
}

struct ibv_qp *make_qp(struct ibv_cq *send_cq, struct ibv_cq *recv_cq, struct ibv_qp_cap caps, bool signals_all)
{
	struct ibv_qp_init_attr wanted = {NULL, send_cq, recv_cq, NULL, caps, IBV_QPT_RC, signals_all};
	struct ibv_qp *qp = ibv_create_qp(pd, &wanted);

	CHECK(qp);
	CHECK(wanted.cap.max_send_wr >= caps.max_send_wr && wanted.cap.max_recv_wr >= caps.max_recv_wr);
	CHECK(wanted.cap.max_inline_data >= caps.max_inline_data);
	return qp;
}

struct ibv_mr *make_region(size_t bytes)
{
	struct ibv_mr *region = ibv_reg_mr(pd, calloc(1, bytes), bytes, ALL_ACCESS | IBV_ACCESS_MW_BIND);

	CHECK(region);
	return region;
}

void move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	struct ibv_qp_attr all = {.qp_state = IBV_QPS_INIT,
				  .port_num = 1,
				  .qp_access_flags = ALL_ACCESS,
				  .path_mtu = IBV_MTU_1024,
				  .dest_qp_num = peer->qp_num,
				  .ah_attr = address,
				  .max_rd_atomic = 16,
				  .max_dest_rd_atomic = 16,
				  .min_rnr_timer = 16,
				  .timeout = 20,
				  .retry_cnt = 7,
				  .rnr_retry = rnr_retry};

	CHECK(!ibv_modify_qp(qp, &all, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	all.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &all,
			     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	all.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &all,
			     IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				     IBV_QP_MAX_QP_RD_ATOMIC));
}

void connect_pair(struct ibv_qp *one, struct ibv_qp *other)
{
	connect_to(one, other);
	connect_to(other, one);
}

double clock_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
	double give_up_at = clock_ms() + PATIENCE_MS;
	struct ibv_wc completion;

	while (ibv_poll_cq(cq, 1, &completion) != 1) {
		CHECK(clock_ms() < give_up_at);
		usleep(100);
	}
	return completion;
}

void wait_for_event(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *unused;

	CHECK(poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, PATIENCE_MS) == 1);
	CHECK(!ibv_get_cq_event(channel, &cq, &unused));
	ibv_ack_cq_events(cq, 1);
}

void wait_for_byte(const char *byte, char value)
{
	for (double give_up_at = clock_ms() + PATIENCE_MS; __atomic_load_n(byte, __ATOMIC_ACQUIRE) != value;
	     usleep(500))
		CHECK(clock_ms() < give_up_at);
}
