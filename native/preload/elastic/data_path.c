#include "data_path.h"

#include <errno.h>
#include <poll.h>

#include "completions.h"
#include "observe/connections.h"
#include "progress.h"
#include "qp.h"

static struct side *elastic_side(struct qp *qp, enum direction direction)
{
	return qp && qp->sides[direction].queue ? &qp->sides[direction] : NULL;
}

static const struct ibv_context_ops *provider(const struct qp *qp, const struct ibv_qp *verbs)
{
	return &(qp ? qp->context : context_of(verbs->context))->ops;
}

static int post(const struct side *side, struct ibv_send_wr **list)
{
	struct cq *cq = side->cq;

	cq_lock(cq);
	int error = queue_post(side->queue, list);

	// Some may be done already, and a software driver frees their slots without being polled.
	if (error == ENOMEM && side->queue->driver.is_software && queue_is_full(side->queue)) {
		completions_gather(cq, (size_t)cq->promised_entries + 1);
		error = queue_post(side->queue, list);
	}
	bool has_backlog = side->queue->backlog.count;

	cq_unlock(cq);
	if (has_backlog)
		progress_watch(cq);
	// There a send is a write() to the kernel, so a thread that only sends can be cancelled.
	if (side->queue->driver.is_software && side->queue->is_send)
		pthread_testcancel();
	return error;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
	struct qp *qp = qp_of(verbs);
	const struct side *side = elastic_side(qp, SEND);

	if (!side)
		return provider(qp, verbs)->post_send(verbs, list, bad);
	int error = post(side, &list);

	if (error && bad)
		*bad = list;
	return error;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *list, struct ibv_recv_wr **bad)
{
	struct qp *qp = qp_of(verbs);
	const struct side *side = elastic_side(qp, RECEIVE);

	if (!side)
		return provider(qp, verbs)->post_recv(verbs, list, bad);
	for (; list; list = list->next) {
		struct ibv_send_wr request = {.wr_id = list->wr_id, .sg_list = list->sg_list, .num_sge = list->num_sge},
				   *first = &request;
		int error = post(side, &first);

		if (error) {
			if (bad)
				*bad = list;
			return error;
		}
	}
	return 0;
}

static int bind_mw(struct ibv_qp *verbs, struct ibv_mw *window, struct ibv_mw_bind *bind)
{
	struct qp *qp = qp_of(verbs);
	const struct side *side = elastic_side(qp, SEND);

	if (!side)
		return provider(qp, verbs)->bind_mw(verbs, window, bind);
	// The program gets the new key now, wherever the request waits. Every provider steps it in this way.
	struct ibv_send_wr request = {.wr_id = bind->wr_id,
				      .opcode = IBV_WR_BIND_MW,
				      .send_flags = bind->send_flags,
				      .bind_mw = {window, ibv_inc_rkey(window->rkey), bind->bind_info}},
			   *first = &request;
	int error = post(side, &first);

	if (!error)
		window->rkey = request.bind_mw.rkey;
	return error;
}

// The device tells of an overflow by an asynchronous event, which the program may never read, and which is not ours to
// take. So a CQ counts as overflowed if it held as much as it can, and an event is waiting. Only emptying it shows
// that.
static bool seems_overflowed(struct cq *cq, int most, int count)
{
	if (count < most || cq->kept.count || !completions_gather(cq, (size_t)cq->verbs->cqe))
		return false;
	bool was_full = (size_t)count + cq->kept.count >= (size_t)cq->verbs->cqe;

	return was_full && poll(&(struct pollfd){cq->verbs->context->async_fd, POLLIN, 0}, 1, 0) > 0;
}

static int poll_mediated(struct cq *cq, int most, struct ibv_wc *completions)
{
	cq_lock(cq);
	int count = completions_poll(cq, most, completions);
	bool has_overflowed = cq->asked_entries && (cq->has_overflowed || seems_overflowed(cq, most, count));

	cq_unlock(cq);
	if (has_overflowed)
		cq_tell_of_overflow(cq);
	return has_overflowed && !count ? -EOVERFLOW : count;
}

static int poll_any(struct ibv_cq *verbs, int most, struct ibv_wc *completions)
{
	struct cq *cq = cq_of(verbs);

	if (!cq)
		return context_of(verbs->context)->ops.poll_cq(verbs, most, completions);
	if (cq->is_mediated)
		return poll_mediated(cq, most, completions);
	// Either this poll sees the change, or the thread that makes it sees this poll.
	cq->plain_polls++;
	bool is_plain = !cq->is_mediated;
	int count = is_plain ? cq->context->ops.poll_cq(verbs, most, completions) : 0;

	cq->plain_polls--;
	return is_plain ? count : poll_mediated(cq, most, completions);
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions)
{
	return connections_look_at(verbs->context, completions, poll_any(verbs, most, completions));
}

static int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
	struct cq *cq = cq_of(verbs);
	int error = 0;

	if (!cq || !cq->is_mediated)
		error = context_of(verbs->context)->ops.req_notify_cq(verbs, solicited_only);
	// It may have become so meanwhile.
	if (cq && cq->is_mediated) {
		cq_lock(cq);
		error = completions_arm(cq, solicited_only);
		cq_unlock(cq);
	}
	return error;
}

void data_path_divert(struct context *context)
{
	struct ibv_context_ops *ops = &context->verbs->ops;

	ops->post_send = post_send;
	ops->post_recv = post_recv;
	ops->bind_mw = ops->bind_mw ? bind_mw : NULL;
	ops->poll_cq = poll_cq;
	ops->req_notify_cq = req_notify_cq;
}

bool is_diverted(const struct context *context)
{
	return context->verbs->ops.poll_cq == poll_cq && context->verbs->ops.post_send == post_send;
}
