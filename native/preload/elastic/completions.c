#include "completions.h"

#define BATCH 64

void completions_note_moved(struct cq *cq, struct queue *queue)
{
	if (queue->backlog.count && !queue->has_moved) {
		queue->has_moved = true;
		queue->next_moved = cq->moved;
		cq->moved = queue;
	}
}

static struct queue *queue_at(const struct cq *cq, uint64_t id)
{
	return place_in_id(id) < cq->places ? cq->queues[place_in_id(id)] : NULL;
}

// Other QPs may share the CQ, with any ids at all.
static bool is_for_program(struct cq *cq, struct ibv_wc *completion, struct slots *slots)
{
	struct queue *queue = queue_at(cq, completion->wr_id);
	enum verdict verdict = queue ? queue_complete(queue, completion) : NOT_OURS;

	*slots = (struct slots){0};
	if (verdict == NOT_OURS)
		return !wakeup_qp_complete(&cq->wakeup, completion);
	*slots = (struct slots){queue->id_prefix, queue->head};
	completions_note_moved(cq, queue);
	return verdict == FOR_PROGRAM;
}

// The queue may have been reset or destroyed since.
static void free_slots(const struct cq *cq, struct slots slots)
{
	struct queue *queue = queue_at(cq, slots.id_prefix);

	if (queue && queue->id_prefix == slots.id_prefix && slots.end > queue->polled && slots.end <= queue->head)
		queue->polled = slots.end;
}

// Gives how many it has for the program, which is fewer than `most` only if the device has no more; or an error.
static int from_device(struct cq *cq, int most, struct ibv_wc *completions)
{
	struct slots slots;
	int shown = 0;

	while (shown < most) {
		int wanted = most - shown, count = cq->context->ops.poll_cq(cq->verbs, wanted, completions + shown);

		if (count < 0)
			return shown ? shown : count;
		for (struct ibv_wc *each = completions + shown, *end = each + count; each < end; each++)
			if (is_for_program(cq, each, &slots)) {
				completions[shown++] = *each;
				free_slots(cq, slots);
			}
		if (count < wanted)
			break;
	}
	return shown;
}

static int from_kept(struct cq *cq, int most, struct ibv_wc *completions)
{
	int shown = 0;

	while (shown < most && cq->kept.count) {
		struct kept_completion first = software_cq_take(&cq->kept);

		completions[shown++] = first.completion;
		free_slots(cq, first.slots);
	}
	return shown;
}

static bool keep_from_device(struct cq *cq, size_t most_kept)
{
	struct ibv_wc batch[BATCH];
	struct slots slots;

	for (int count = BATCH; count == BATCH && cq->kept.count < most_kept;) {
		if (!software_cq_make_room(&cq->kept, BATCH))
			return false;
		count = cq->context->ops.poll_cq(cq->verbs, BATCH, batch);
		for (int at = 0; at < count; at++)
			if (is_for_program(cq, &batch[at], &slots))
				software_cq_add(&cq->kept, batch[at], slots);
	}
	return true;
}

// True if it has made completions of its own.
static bool serve_moved(struct cq *cq)
{
	size_t before = cq->kept.count;

	for (; cq->moved; cq->moved = cq->moved->next_moved) {
		struct queue *queue = cq->moved;

		queue->has_moved = false;
		queue_refill(queue);
		// Past that many, a real CQ would have overflowed. The rest follow as the program polls.
		while (queue_has_flush(queue) && cq->kept.count <= (size_t)cq->promised_entries &&
		       software_cq_make_room(&cq->kept, 1))
			software_cq_add(&cq->kept, queue_take_flush(queue), (struct slots){0});
	}
	return cq->kept.count > before;
}

// An earlier ring may have come before the program armed the CQ, so that one is taken out first.
static void wake_program(struct cq *cq)
{
	if (cq->wakeup.is_posted) {
		keep_from_device(cq, cq->kept.count + (size_t)cq->verbs->cqe + 1);
		serve_moved(cq);
	}
	wakeup_qp_post(&cq->wakeup, &cq->context->ops);
}

int completions_poll(struct cq *cq, int most, struct ibv_wc *completions)
{
	int taken = from_kept(cq, most, completions);
	int polled = from_device(cq, most - taken, completions + taken);

	taken += polled > 0 ? polled : 0;
	if (serve_moved(cq)) {
		taken += from_kept(cq, most - taken, completions + taken);
		if (cq->kept.count)
			wake_program(cq);
	}
	return taken ? taken : polled;
}

int completions_arm(struct cq *cq, int solicited_only)
{
	// Soft-RoCE does not take the wake-up QP's failure for a solicited completion, as it should.
	int error = cq->context->ops.req_notify_cq(cq->verbs, solicited_only && !cq->kept.count);

	// An adapter gives an event at once if it has completions that were not polled, and programs count on that.
	if (!error && cq->kept.count)
		wake_program(cq);
	return error;
}

bool completions_gather(struct cq *cq, size_t most_kept)
{
	bool has_memory = keep_from_device(cq, most_kept);

	if (serve_moved(cq))
		wake_program(cq);
	return has_memory;
}
