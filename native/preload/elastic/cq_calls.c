// Makes, resizes and destroys CQs. One that is too large gets the largest size that fits.
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/param.h>

#include "data_path.h"
#include "observe/extended_cq.h"
#include "observe/say.h"
#include "observe/tell.h"
#include "plans.h"
#include "progress.h"

// It holds the queues of a few QPs.
#define MIN_CUT_ENTRIES 256

// What a parent has made is left as it is, since one of its threads may have been changing it at the fork.
static void forget(struct object *object)
{
	struct cq *cq = (struct cq *)object;

	progress_unwatch(cq);
	object_remove(object);
	if (object->forks != fork_count())
		return;
	// Another process may have the context open too, and go on using the wake-up QP and the inline blocks.
	for (uint32_t place = 0; place < cq->places; place++)
		if (cq->queues[place]) {
			cq->queues[place]->blocks = cq->context->is_closing ? NULL : cq->queues[place]->blocks;
			queue_free(cq->queues[place]);
		}
	pthread_mutex_destroy(&cq->lock);
	free(cq->kept.items);
	free(cq->queues);
	free(cq);
}

static struct ibv_cq *make_smaller(const struct context *context, int asked, void *cq_context,
				   struct ibv_comp_channel *channel, int vector)
{
	const struct real_calls *calls = real(context->verbs);
	struct ibv_device_attr device;
	struct ibv_cq *verbs = NULL;
	struct plan plan;
	int error = errno;

	if ((error != EINVAL && error != ENOMEM) || calls->ibv_query_device(context->verbs, &device) ||
	    (error == EINVAL && asked < device.max_cqe))
		return NULL;
	plan_for(context, &(struct ibv_qp_cap){0}, true, &plan);
	for (int entries = asked > device.max_cqe ? device.max_cqe : asked / 2;
	     plan.limits.may_cut && !verbs && entries >= MIN_CUT_ENTRIES; entries /= 2)
		verbs = calls->ibv_create_cq(context->verbs, entries, cq_context, channel, vector);
	return verbs;
}

EXPORTED struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
				      struct ibv_comp_channel *channel, int comp_vector)
{
	static atomic_bool has_said;
	int saved_errno = errno;
	struct ibv_cq *verbs = real(context)->ibv_create_cq(context, cqe, cq_context, channel, comp_vector);
	struct context *ours = context_of(context);
	bool is_cut = !verbs && ours && cqe > 0;

	if (is_cut) {
		int error = errno;

		verbs = is_diverted(ours) ? make_smaller(ours, cqe, cq_context, channel, comp_vector) : NULL;
		tell_failure((struct failure){"ibv_create_cq", ours->device, error, .asked.max_recv_wr = (uint32_t)cqe,
					      .is_handled = verbs});
		errno = verbs ? saved_errno : error;
	}
	if (verbs && is_cut && !atomic_exchange(&has_said, true))
		say("a CQ of %d entries on %s has %d, which is as many as fit. It cannot overflow while its queues' "
		    "depths sum to less.",
		    cqe, ours->device->name, verbs->cqe);
	struct cq *cq = verbs && ours ? malloc(sizeof(*cq)) : NULL;

	if (cq) {
		*cq = (struct cq){{KIND_CQ, .forget = forget},
				  ours,
				  verbs,
				  .asked_entries = is_cut ? cqe : 0,
				  .lock = PTHREAD_MUTEX_INITIALIZER,
				  .promised_entries = verbs->cqe};
		if (!object_add(&cq->object, verbs, ours->family))
			free(cq);
	}
	return verbs;
}

EXPORTED int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	int error = real(context)->ibv_get_async_event(context, event);
	struct cq *cq = !error && event->event_type == IBV_EVENT_CQ_ERR ? cq_of(event->element.cq) : NULL;

	if (cq && cq->asked_entries)
		cq_tell_of_overflow(cq);
	return error;
}

EXPORTED int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
	struct cq *ours = cq_of(cq);

	if (!ours || cqe <= 0)
		return real(cq->context)->ibv_resize_cq(cq, cqe);
	cq_lock(ours);
	int64_t internal = ours->internal_entries;
	int error = real(cq->context)->ibv_resize_cq(cq, cqe + internal <= INT_MAX ? (int)(cqe + internal) : cqe);

	// Our entries may have taken it past the device's limit.
	if (error && internal && ours->depths < cqe) {
		error = real(cq->context)->ibv_resize_cq(cq, cqe);
		internal = 0;
	}
	if (!error)
		ours->promised_entries = cq->cqe - internal;
	cq_unlock(ours);
	return error;
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct cq *ours = cq_of(cq);

	if (!ours)
		return extended_cq_destroy(cq);
	cq_lock(ours);
	// With a QP still on it, the call will fail, and the CQ must go on working.
	bool is_unused = !ours->qps;

	if (is_unused && ours->wakeup.qp) {
		wakeup_qp_destroy(&ours->wakeup);
		ours->internal_entries--;
	}
	cq_unlock(ours);
	if (is_unused) {
		progress_unwatch(ours);
		object_set_hidden(&ours->object, true);
	}
	return object_after_freeing(&ours->object, real(cq->context)->ibv_destroy_cq(cq));
}
