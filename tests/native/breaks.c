// Two QPs on one device, of which one fails. Usage: breaks HOW [extended]
//   well          nothing fails, and both are stopped with receives posted
//   no_receive    a send finds no receive
//   bad_key       a write has the wrong key
//   no_memory     it registers memory that is not mapped
//   no_port       it gives a port that is not there
//   stays         as bad_key, but it does not poll, and stays
#include <string.h>
#include <unistd.h>

#include "pair.h"

static enum ibv_wc_status next_status(struct ibv_cq_ex *cq)
{
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
		usleep(1000);
	enum ibv_wc_status status = cq->status;

	ibv_end_poll(cq);
	return status;
}

int main(int count, char **arguments)
{
	CHECK(count > 1);
	const char *how = arguments[1];
	bool is_send = strcmp(how, "no_receive") == 0, is_well = strcmp(how, "well") == 0;

	open_device();
	rnr_retry = 1;
	if (strcmp(how, "no_memory") == 0)
		CHECK(ibv_reg_mr(pd, (void *)0x1000, 4096, ALL_ACCESS)); // NOLINT(performance-no-int-to-ptr)
	struct ibv_cq_init_attr_ex wanted = {.cqe = 8, .wc_flags = IBV_WC_EX_WITH_QP_NUM};
	struct ibv_cq_ex *extended = count > 2 ? ibv_create_cq_ex(context, &wanted) : NULL;
	struct ibv_cq *cq = extended ? ibv_cq_ex_to_cq(extended) : make_cq(8, NULL);
	struct ibv_qp_cap caps = {1, 1, 1, 1, 0};
	struct ibv_qp *near = make_qp(cq, cq, caps, true), *far = make_qp(cq, cq, caps, true);
	struct ibv_mr *region = make_region(64);
	struct ibv_sge piece = {(uintptr_t)region->addr, 8, region->lkey};
	struct ibv_recv_wr *refused_receive;
	struct ibv_send_wr *refused, request = {0,
						NULL,
						&piece,
						1,
						is_send ? IBV_WR_SEND : IBV_WR_RDMA_WRITE,
						.wr.rdma = {(uintptr_t)region->addr, region->rkey ^ !is_well}};

	if (strcmp(how, "no_port") == 0)
		CHECK(!ibv_modify_qp(near, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 9},
				     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	connect_pair(near, far);
	CHECK(!ibv_post_send(near, &request, &refused));
	if (strcmp(how, "stays") == 0)
		pause();
	CHECK((extended ? next_status(extended) : next_completion(cq).status) == IBV_WC_SUCCESS);
	CHECK(!ibv_post_recv(far, &(struct ibv_recv_wr){0, NULL, &piece, 1}, &refused_receive));
	move_to(far, IBV_QPS_ERR);
	CHECK((extended ? next_status(extended) : next_completion(cq).status) == IBV_WC_WR_FLUSH_ERR);
	CHECK(!ibv_destroy_qp(near) && !ibv_destroy_qp(far) && !ibv_destroy_cq(cq));
	return 0;
}
