#include "wakeup_qp.h"

#include "observe/real.h"
#include "queue.h"

#define WAKEUP_ID (ID_MARK | UINT64_C(0xffffffffffffff))
// A driver may free a slot only just after it has given the completion.
#define WAKEUP_DEPTH 4

bool wakeup_qp_make(struct wakeup_qp *wakeup, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq, .recv_cq = cq, .cap = {WAKEUP_DEPTH, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	// A PD of its own, since the program may free its PDs before the CQ.
	struct ibv_pd *pd = real(cq->context)->ibv_alloc_pd(cq->context);

	wakeup->qp = pd ? real(cq->context)->ibv_create_qp(pd, &wanted) : NULL;
	if (!wakeup->qp) {
		if (pd)
			real(cq->context)->ibv_dealloc_pd(pd);
		return false;
	}
	wakeup->qp_num = wakeup->qp->qp_num;
	wakeup->is_posted = false;
	// There is no way straight from the reset state to the error state.
	if (real(cq->context)
		    ->ibv_modify_qp(wakeup->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1},
				    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) ||
	    real(cq->context)->ibv_modify_qp(wakeup->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE))
		wakeup_qp_destroy(wakeup);
	return wakeup->qp;
}

void wakeup_qp_destroy(struct wakeup_qp *wakeup)
{
	struct ibv_pd *pd = wakeup->qp ? wakeup->qp->pd : NULL;

	if (pd && real(pd->context)->ibv_destroy_qp(wakeup->qp) == 0)
		real(pd->context)->ibv_dealloc_pd(pd);
	wakeup->qp = NULL;
}

void wakeup_qp_post(struct wakeup_qp *wakeup, const struct ibv_context_ops *ops)
{
	struct ibv_send_wr send = {.wr_id = WAKEUP_ID, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;

	if (wakeup->qp && !wakeup->is_posted)
		wakeup->is_posted = ops->post_send(wakeup->qp, &send, &bad) == 0;
}

bool wakeup_qp_complete(struct wakeup_qp *wakeup, const struct ibv_wc *completion)
{
	if (completion->wr_id != WAKEUP_ID || completion->qp_num != wakeup->qp_num)
		return false;
	wakeup->is_posted = false;
	return true;
}
