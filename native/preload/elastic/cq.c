#include "cq.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "observe/real.h"
#include "observe/say.h"
#include "observe/tell.h"

#define FIRST_PLACES 8
#define PLAIN_POLLS_TIMEOUT_MS 10000
#define PLAIN_POLLS_PAUSE_US 100
// Not 0, so that no id of ours looks like a tag and a counter of the program's.
#define FIRST_GENERATION 0x7b5
// The last is in the wake-up QP's id.
#define MAX_PLACES ((1U << ID_PLACE_BITS) - 1)
// A ring is rounded up to a power of two, and an entry has up to 128 bytes.
#define MAX_BYTES_FOR_ENTRY 256

void cq_lock(struct cq *cq)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	pthread_mutex_lock(&cq->lock);
	cq->cancel_state = state;
}

void cq_unlock(struct cq *cq)
{
	int state = cq->cancel_state;

	pthread_mutex_unlock(&cq->lock);
	pthread_setcancelstate(state, NULL);
}

// Soft-RoCE unmaps the old ring before it maps the new, and loses the CQ if that fails.
static bool has_address_space(int64_t entries)
{
	size_t bytes = (size_t)entries * MAX_BYTES_FOR_ENTRY;
	void *trial = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	return trial != MAP_FAILED && munmap(trial, bytes) == 0;
}

// The program may have sized it for just its own completions. One that holds all its queues' requests cannot overflow.
static bool make_room(struct cq *cq, int64_t more_internal)
{
	int64_t wanted = cq->promised_entries + cq->internal_entries + more_internal;

	if (wanted <= cq->verbs->cqe || cq->depths + (cq->verbs->channel != NULL) <= cq->verbs->cqe)
		return true;
	return cq->driver.can_resize_cq && wanted <= INT_MAX && has_address_space(wanted) &&
	       real(cq->verbs->context)->ibv_resize_cq(cq->verbs, (int)wanted) == 0;
}

void cq_count_queue(struct cq *cq, int64_t depth, int sign)
{
	if (!cq)
		return;
	cq_lock(cq);
	cq->depths += sign * depth;
	cq->qps += sign;
	bool is_outgrown = cq->asked_entries && cq->depths > cq->verbs->cqe;
	bool may_overflow = sign > 0 && (is_outgrown || (cq->internal_entries && !make_room(cq, 0))) && !cq->has_warned;

	cq->has_warned |= may_overflow;
	if (is_outgrown)
		cq->is_mediated = true; // So that an overflow is noticed.
	cq_unlock(cq);
	if (may_overflow && is_outgrown)
		say("the queues on a CQ that was cut to %d entries are now deeper than that, so it may overflow.",
		    cq->verbs->cqe);
	else if (may_overflow)
		say("a CQ of an elastic QP cannot be made larger for one more QP, and may overflow if the "
		    "program fills it.");
}

static bool find_place(struct cq *cq)
{
	while (cq->first_free_place < cq->places && cq->queues[cq->first_free_place])
		cq->first_free_place++;
	if (cq->first_free_place < cq->places)
		return cq->first_free_place < MAX_PLACES;
	uint32_t places = cq->places ? 2 * cq->places : FIRST_PLACES;
	struct queue **queues = reallocarray(cq->queues, places, sizeof(struct queue *));

	if (!queues)
		return false;
	for (; cq->places < places; cq->places++)
		queues[cq->places] = NULL;
	cq->queues = queues;
	return true;
}

static bool has_wakeup_qp(struct cq *cq)
{
	if (!cq->verbs->channel || cq->wakeup.qp)
		return true;
	if (!cq->driver.flush_gives_event || !make_room(cq, 1) || !wakeup_qp_make(&cq->wakeup, cq->verbs))
		return false;
	cq->internal_entries++;
	return true;
}

static uint32_t internal_entries_of(const struct queue *queue)
{
	return queue->signal_every ? queue->sizes.depth / queue->signal_every : 0;
}

static bool is_cut(const struct queue *queue)
{
	return queue->sizes.depth < queue->sizes.asked_depth;
}

static bool has_room_for_signals(struct cq *cq, struct queue *queue)
{
	if (queue->signals_all || !(is_cut(queue) || queue->driver.is_software))
		return true;
	// One half of the queue is refilled while the other is at work.
	queue->signal_every = (queue->sizes.depth + 1) / 2;
	if (make_room(cq, internal_entries_of(queue)))
		return true;
	queue->signal_every = 0;
	return !is_cut(queue);
}

// False if a poll never ends, as that of a thread which was cancelled in it does not.
static bool mediate(struct cq *cq)
{
	int64_t give_up_at = now_ms() + PLAIN_POLLS_TIMEOUT_MS;
	int state;

	cq->is_mediated = true;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	while (cq->plain_polls && now_ms() < give_up_at)
		sleep_us(PLAIN_POLLS_PAUSE_US);
	pthread_setcancelstate(state, NULL);
	return now_ms() < give_up_at;
}

bool cq_attach(struct cq *cq, struct queue *queue)
{
	if (!mediate(cq))
		return false;
	cq_lock(cq);
	cq->driver = queue->driver;
	// A queue that only copies inline data has no backlog, and can do without a wake-up QP.
	bool is_ready = !cq->has_direct_view && find_place(cq) && software_cq_make_room(&cq->kept, 1) &&
			(has_wakeup_qp(cq) || !is_cut(queue)) && has_room_for_signals(cq, queue);

	if (is_ready) {
		uint64_t generation = (FIRST_GENERATION + cq->generation++) % (1U << ID_GENERATION_BITS);

		queue->id_prefix = ID_MARK | (generation << ID_PLACE_BITS | cq->first_free_place) << ID_NUMBER_BITS;
		cq->queues[cq->first_free_place] = queue;
		cq->internal_entries += internal_entries_of(queue);
		cq->queue_count++;
	}
	cq_unlock(cq);
	return is_ready;
}

void cq_detach(struct cq *cq, struct queue *queue)
{
	uint32_t place = place_in_id(queue->id_prefix);

	cq_lock(cq);
	cq->queues[place] = NULL;
	cq->queue_count--;
	cq->internal_entries -= internal_entries_of(queue);
	if (place < cq->first_free_place)
		cq->first_free_place = place;
	cq_unlock(cq);
	queue_free(queue);
}

void cq_tell_of_overflow(struct cq *cq)
{
	cq_lock(cq);
	bool is_news = !cq->has_overflowed;

	cq->is_mediated = true;
	cq->has_overflowed = true;
	cq_unlock(cq);
	if (!is_news)
		return;
	say("a CQ that was cut to %d entries has overflowed, and completions are lost. Polling it fails once it is "
	    "empty.",
	    cq->verbs->cqe);
	tell_failure((struct failure){"ibv_poll_cq", cq->context->device, EOVERFLOW,
				      .asked.max_recv_wr = (uint32_t)cq->asked_entries});
}
