#include "extended_cq.h"

#include <errno.h>
#include <stdlib.h>

#include "connections.h"
#include "tell.h"

struct extended_cq {
	struct object object;
	// The provider's own.
	int (*start_poll)(struct ibv_cq_ex *verbs, struct ibv_poll_cq_attr *attr);
	int (*next_poll)(struct ibv_cq_ex *verbs);
	void (*end_poll)(struct ibv_cq_ex *verbs);
	struct ibv_cq_ex *verbs;
	bool has_qp_nums;
	// The worst of this batch. It is told at the batch's end, since the provider holds its lock until then.
	atomic_int status;
	atomic_uint qp_num;
};

static struct extended_cq *record_of(const struct ibv_cq_ex *verbs)
{
	return object_find(verbs, KIND_EXTENDED_CQ);
}

static int look_at(struct extended_cq *cq, int error)
{
	if (!error && cq->verbs->status != IBV_WC_SUCCESS && (!cq->status || cq->status == IBV_WC_WR_FLUSH_ERR)) {
		cq->qp_num = cq->has_qp_nums ? ibv_wc_read_qp_num(cq->verbs) : 0;
		cq->status = cq->verbs->status;
	}
	return error;
}

static int start_poll(struct ibv_cq_ex *verbs, struct ibv_poll_cq_attr *attr)
{
	struct extended_cq *cq = record_of(verbs);

	return look_at(cq, cq->start_poll(verbs, attr));
}

static int next_poll(struct ibv_cq_ex *verbs)
{
	struct extended_cq *cq = record_of(verbs);

	return look_at(cq, cq->next_poll(verbs));
}

static void end_poll(struct ibv_cq_ex *verbs)
{
	struct extended_cq *cq = record_of(verbs);
	int status = cq->status ? atomic_exchange(&cq->status, 0) : 0;
	uint32_t qp_num = cq->qp_num;

	cq->end_poll(verbs);
	if (status)
		connection_failed(verbs->context, qp_num, status);
}

struct ibv_cq_ex *extended_cq_create(struct ibv_context *verbs, struct ibv_cq_init_attr_ex *wanted)
{
	struct context *context = context_of(verbs);
	struct ibv_cq_ex *made = context->create_cq_ex(verbs, wanted);

	if (!made) {
		tell_failure(
			(struct failure){"ibv_create_cq", context->device, errno, .asked.max_recv_wr = wanted->cqe});
		return NULL;
	}
	struct extended_cq *cq = made->start_poll ? malloc(sizeof(*cq)) : NULL;

	if (!cq)
		return made;
	*cq = (struct extended_cq){{KIND_EXTENDED_CQ, .forget = object_free},
				   made->start_poll,
				   made->next_poll,
				   made->end_poll,
				   made,
				   .has_qp_nums = wanted->wc_flags & IBV_WC_EX_WITH_QP_NUM && made->read_qp_num};
	if (object_add(&cq->object, made, context->family)) {
		made->start_poll = start_poll;
		made->next_poll = next_poll;
		made->end_poll = end_poll;
	} else {
		free(cq);
	}
	return made;
}

int extended_cq_destroy(struct ibv_cq *verbs)
{
	struct extended_cq *cq = record_of((struct ibv_cq_ex *)verbs);

	if (!cq)
		return real(verbs->context)->ibv_destroy_cq(verbs);
	// The call may fail, or wait for a thread that still polls, so the record must be found until it has ended.
	int error = real(verbs->context)->ibv_destroy_cq(verbs);

	return object_after_freeing(&cq->object, error);
}
