#include "qp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "completions.h"
#include "observe/connections.h"
#include "observe/real.h"
#include "ride_out.h"

// 0.32 ms, in the encoding of min_rnr_timer, where 0 is the longest. A backlog is refilled in about that time.
#define SHORT_RNR_TIMER 10

void qp_free(struct qp *qp)
{
	// A context that closes takes its CQs along, with their queues.
	for (struct side *side = qp->sides; !qp->context->is_closing && side < qp->sides + DIRECTIONS; side++) {
		if (side->queue)
			cq_detach(side->cq, side->queue);
		cq_count_queue(side->cq, side->depth, -1);
	}
	free(qp);
}

void qp_forget(struct object *object)
{
	struct qp *qp = (struct qp *)object;

	object_remove(object);
	accounting_remove_qp(qp->booked);
	qp_free(qp);
}

// No lock is held across the real call, since a destroy waits for other threads to acknowledge events.
static void hold_backlogs(struct qp *qp, bool is_held)
{
	for (int direction = 0; qp && direction < DIRECTIONS; direction++) {
		struct side *side = &qp->sides[direction];

		if (side->queue) {
			cq_lock(side->cq);
			side->queue->is_held = is_held;
			cq_unlock(side->cq);
		}
	}
}

// Adapters' providers purge a dead QP's completions, and so must we from those that we keep. Software drivers leave
// them, so ours are taken out while their ids can still be translated. False if there was no memory for that.
static bool clear_away(struct cq *cq, struct queue *queue, uint32_t qp_num)
{
	if (!cq)
		return true;
	cq_lock(cq);
	bool is_clear = !queue || completions_gather(cq, cq->kept.count + (size_t)cq->verbs->cqe + 1);

	if (queue)
		queue_clear(queue);
	if (!cq->driver.is_software)
		software_cq_drop_of_qp(&cq->kept, qp_num);
	cq_unlock(cq);
	return is_clear;
}

static int reset(struct ibv_qp *verbs, struct ibv_qp_attr *attributes, int mask)
{
	struct qp *qp = qp_of(verbs);

	hold_backlogs(qp, true);
	int error = real(verbs->context)->ibv_modify_qp(verbs, attributes, mask);

	if (!error) {
		clear_away(cq_of(verbs->send_cq), qp ? qp->sides[SEND].queue : NULL, verbs->qp_num);
		clear_away(cq_of(verbs->recv_cq), qp ? qp->sides[RECEIVE].queue : NULL, verbs->qp_num);
	}
	hold_backlogs(qp, false);
	return error;
}

static int modify(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	struct qp *ours = qp_of(qp);

	if (attr_mask & IBV_QP_CAP && qp_is_elastic(ours))
		return errno = EINVAL;
	if (attr_mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET)
		return reset(qp, attr, attr_mask);
	bool shortens_rnr_timer = attr_mask & IBV_QP_MIN_RNR_TIMER && ours && ours->sides[RECEIVE].queue;

	if (!shortens_rnr_timer && !ride_out_applies(qp))
		return real(qp->context)->ibv_modify_qp(qp, attr, attr_mask);
	// The struct has grown over the years, and only a program that knows of its last member can have set that.
	struct ibv_qp_attr changed = {0};

	memcpy(&changed, attr,
	       attr_mask & IBV_QP_RATE_LIMIT ? sizeof(changed) : offsetof(struct ibv_qp_attr, rate_limit));
	if (shortens_rnr_timer && (!changed.min_rnr_timer || changed.min_rnr_timer > SHORT_RNR_TIMER))
		changed.min_rnr_timer = SHORT_RNR_TIMER;
	int error = ride_out_modify(qp, &changed, attr_mask);

	if (!error && shortens_rnr_timer)
		ours->asked_rnr_timer = attr->min_rnr_timer;
	return error;
}

EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	connection_changing(qp, attr, attr_mask);
	int error = modify(qp, attr, attr_mask);

	connection_changed(qp, attr, attr_mask, error);
	return error;
}

EXPORTED int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
			  struct ibv_qp_init_attr *init_attr)
{
	int error = real(qp->context)->ibv_query_qp(qp, attr, attr_mask, init_attr);
	struct qp *ours = qp_of(qp);

	if (!error && qp_is_elastic(ours)) {
		int rnr_timer = ours->asked_rnr_timer;

		attr->cap = init_attr->cap = ours->asked;
		if (rnr_timer >= 0)
			attr->min_rnr_timer = (uint8_t)rnr_timer;
	}
	return error;
}

EXPORTED int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct cq *cqs[DIRECTIONS] = {cq_of(qp->send_cq), cq_of(qp->recv_cq)};
	struct qp *ours = qp_of(qp);
	uint32_t qp_num = qp->qp_num;

	connection_forget(qp->context, qp_num); // Afterwards its number may be another's.
	hold_backlogs(ours, true);
	if (ours)
		object_set_hidden(&ours->object, true);
	int error = real(qp->context)->ibv_destroy_qp(qp);

	if (error)
		hold_backlogs(ours, false);
	// A queue whose completions could not be taken out stays with its CQ, so that they are hidden when they come.
	for (int direction = 0; !error && direction < DIRECTIONS; direction++)
		if (!clear_away(cqs[direction], ours ? ours->sides[direction].queue : NULL, qp_num) && ours)
			ours->sides[direction].queue = NULL;
	return ours ? object_after_freeing(&ours->object, error) : error;
}
