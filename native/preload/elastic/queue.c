#include "queue.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "observe/real.h"
#include "observe/regions.h"
#include "requests.h"

#define BATCH 32
#define NUMBER_MASK ((UINT64_C(1) << ID_NUMBER_BITS) - 1)
#define MISSED_FLUSH_US 100000
// Nothing tells of unsignalled sends that have succeeded, so a queue that may be waiting for those waits only this
// long.
#define STILL_TIMEOUT_US 1000000

struct posted {
	uint64_t wr_id;
	uint32_t unsignalled; // In a row, up to this one.
	bool is_for_program;
};

static bool make_blocks(struct queue *queue)
{
	size_t bytes = (size_t)queue->sizes.depth * queue->sizes.max_inline;
	// Whole pages of their own, since ibv_fork_init keeps registered pages from a child.
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		return false;
	queue->blocks = register_uncounted(queue->qp->pd, memory, bytes);
	if (!queue->blocks)
		munmap(memory, bytes);
	return queue->blocks;
}

struct queue *queue_new(struct ibv_qp *qp, const struct ibv_context_ops *ops, bool is_send, struct queue_sizes sizes,
			uint64_t *mapping_bytes)
{
	struct queue *queue = sizes.depth && sizes.depth <= MAX_DEVICE_DEPTH ? malloc(sizeof(*queue)) : NULL;

	if (!queue)
		return NULL;
	*queue = (struct queue){qp, ops, qp->qp_num, is_send, .signals_all = !is_send, .sizes = sizes};
	if (backlog_make(&queue->backlog, is_send, sizes.asked_depth, sizes.max_sge, sizes.max_inline))
		queue->posted = calloc(sizes.depth, sizeof(*queue->posted));
	else
		*mapping_bytes = backlog_bytes(&queue->backlog);
	if (queue->posted && (sizes.max_inline <= sizes.device_inline || make_blocks(queue)))
		return queue;
	queue_free(queue);
	return NULL;
}

void queue_clear(struct queue *queue)
{
	while (queue->backlog.count)
		backlog_drop_first(&queue->backlog);
	queue->polled = queue->head = queue->tail;
	queue->unsignalled = 0;
	queue->has_failed = queue->may_miss_flush = queue->is_refused = false;
}

void queue_free(struct queue *queue)
{
	if (queue->blocks) {
		struct ibv_mr blocks = *queue->blocks;

		if (real(blocks.context)->ibv_dereg_mr(queue->blocks) == 0)
			munmap(blocks.addr, blocks.length);
	}
	backlog_free(&queue->backlog);
	free(queue->posted);
	free(queue);
}

static uint32_t on_device(const struct queue *queue)
{
	return (uint32_t)(queue->tail - queue->head);
}

// On an adapter a slot is taken until the program has polled it free, and programs pace themselves by that.
static uint32_t room_for_program(const struct queue *queue)
{
	uint64_t taken = queue->tail - (queue->driver.is_software ? queue->head : queue->polled) + queue->backlog.count;

	return queue->sizes.asked_depth - (uint32_t)taken;
}

bool queue_is_full(const struct queue *queue)
{
	return !room_for_program(queue);
}

// What any device would refuse at once. For a request that waits in the backlog, that would be too late.
static bool is_valid(const struct queue *queue, const struct ibv_send_wr *wr)
{
	return (uint32_t)wr->num_sge <= queue->sizes.max_sge && (uint32_t)wr->opcode <= IBV_WR_SEND_WITH_INV &&
	       (!request_is_inline(wr) || request_bytes(wr) <= queue->sizes.max_inline);
}

// Makes `copy` what the device gets as the request with this running number.
static void prepare(struct queue *queue, uint64_t number, struct ibv_send_wr *copy, struct ibv_sge *block)
{
	size_t slot = number % queue->sizes.depth;
	uint32_t before = number == queue->tail ? queue->unsignalled
						: queue->posted[(number - 1) % queue->sizes.depth].unsignalled;
	bool is_for_program = queue->signals_all || copy->send_flags & IBV_SEND_SIGNALED;
	bool is_signalled = is_for_program || before + 1 == queue->signal_every;

	queue->posted[slot] = (struct posted){copy->wr_id, is_signalled ? 0 : before + 1, is_for_program};
	copy->wr_id = queue->id_prefix | (number & NUMBER_MASK);
	copy->send_flags |= is_signalled ? IBV_SEND_SIGNALED : 0;
	if (queue->blocks && request_is_inline(copy) &&
	    (!queue->sizes.device_inline || request_bytes(copy) > queue->sizes.device_inline)) {
		copy->num_sge =
			request_gather(copy, (char *)queue->blocks->addr + slot * queue->sizes.max_inline, block);
		copy->sg_list = block;
		block->lkey = queue->blocks->lkey;
		copy->send_flags &= ~(unsigned int)IBV_SEND_INLINE;
	}
}

// The device may be fuller than we think. But providers also say ENOMEM of a request that they will never take.
static bool may_get_room(const struct queue *queue)
{
	bool awaits_completion = on_device(queue) > queue->unsignalled;
	// A software driver may free a slot only just after it has given the completion.
	bool is_in_use = on_device(queue) || queue->driver.is_software;

	return awaits_completion || (is_in_use && queue->still_us < STILL_TIMEOUT_US);
}

// Posts up to `most`, or as many as the device has room for, and moves `*list` past them.
static int to_device(struct queue *queue, struct ibv_send_wr **list, uint32_t most)
{
	uint64_t start = queue->tail, end = MIN(queue->head + queue->sizes.depth, queue->tail + most);
	int error = 0;

	while (!error && *list && queue->tail < end) {
		struct ibv_send_wr batch[BATCH];
		struct ibv_sge blocks[BATCH];
		uint32_t count = 0, room = (uint32_t)(end - queue->tail);

		for (struct ibv_send_wr *wr = *list; wr && count < BATCH && count < room && is_valid(queue, wr);
		     wr = wr->next) {
			if (count && (request_is_bind_call(wr) || request_is_bind_call(batch)))
				break;
			request_copy(&batch[count], wr);
			prepare(queue, queue->tail + count, &batch[count], &blocks[count]);
			count++;
		}
		if (!count)
			return EINVAL;
		error = queue->is_send ? requests_send(queue->ops, queue->qp, batch, &count)
				       : requests_receive(queue->ops, queue->qp, batch, &count);
		for (; count && *list; count--) {
			queue->unsignalled = queue->posted[queue->tail++ % queue->sizes.depth].unsignalled;
			*list = (*list)->next;
		}
	}
	bool was_refused = queue->is_refused && queue->tail == start;

	queue->is_refused = abs(error) == ENOMEM || abs(error) == ENOSPC;
	if (queue->is_refused && !was_refused)
		queue->still_us = 0;
	return queue->is_refused && may_get_room(queue) ? 0 : error;
}

int queue_post(struct queue *queue, struct ibv_send_wr **list)
{
	int error = queue->backlog.count ? 0 : to_device(queue, list, room_for_program(queue));

	if (error)
		return error;
	for (; *list; *list = (*list)->next) {
		if (!is_valid(queue, *list))
			return EINVAL;
		if (queue_is_full(queue))
			return ENOMEM;
		backlog_add(&queue->backlog, *list);
	}
	return 0;
}

static void fail(struct queue *queue, enum ibv_wc_status next_failure)
{
	if (!queue->has_failed)
		queue->next_failure = next_failure;
	queue->has_failed = true;
	queue->still_us = 0;
}

// Only the id, the status and the QP's number are valid in a completion that has failed.
enum verdict queue_complete(struct queue *queue, struct ibv_wc *completion)
{
	uint64_t ahead = (completion->wr_id - queue->head) & NUMBER_MASK;

	if (completion->qp_num != queue->qp_num || (completion->wr_id & ~NUMBER_MASK) != queue->id_prefix)
		return NOT_OURS;
	// The QP's other direction may be on this CQ too, with the program's own ids.
	if (completion->status == IBV_WC_SUCCESS && queue->is_send == (bool)(completion->opcode & IBV_WC_RECV))
		return NOT_OURS;
	if (ahead >= on_device(queue))
		return completion->status == IBV_WC_SUCCESS ? INTERNAL : NOT_OURS;
	const struct posted *posted = &queue->posted[(queue->head + ahead) % queue->sizes.depth];

	queue->head += ahead + 1;
	completion->wr_id = posted->wr_id;
	if (completion->status == IBV_WC_SUCCESS)
		return posted->is_for_program ? FOR_PROGRAM : INTERNAL;
	fail(queue, IBV_WC_WR_FLUSH_ERR);
	return FOR_PROGRAM;
}

static bool is_in_error(const struct queue *queue)
{
	struct ibv_qp_init_attr made;
	struct ibv_qp_attr now;

	return real(queue->qp->context)->ibv_query_qp(queue->qp, &now, IBV_QP_STATE, &made) == 0 &&
	       now.qp_state == IBV_QPS_ERR;
}

static void move_to_error(const struct queue *queue)
{
	real(queue->qp->context)
		->ibv_modify_qp(queue->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

void queue_refill(struct queue *queue)
{
	struct ibv_send_wr batch[BATCH], *rest = NULL;
	int error = 0;

	while (!error && !rest && queue->backlog.count && !queue->is_held && !queue->has_failed &&
	       on_device(queue) < queue->sizes.depth) {
		uint64_t before = queue->tail;

		backlog_peek(&queue->backlog, rest = batch, MIN(BATCH, queue->sizes.depth - on_device(queue)));
		error = to_device(queue, &rest, BATCH);
		// Soft-RoCE does not flush a receive that comes after its QP has failed, which we may not know of yet.
		queue->may_miss_flush |= queue->driver.is_software && !queue->is_send && queue->tail > before;
		for (; before < queue->tail; before++)
			backlog_drop_first(&queue->backlog);
	}
	// The program was told that this request was taken, so now it can only complete with an error.
	if (error) {
		fail(queue, is_in_error(queue) ? IBV_WC_WR_FLUSH_ERR : IBV_WC_LOC_QP_OP_ERR);
		move_to_error(queue);
	}
}

bool queue_has_flush(const struct queue *queue)
{
	return queue->has_failed && queue->backlog.count && !queue->is_held &&
	       (!on_device(queue) || queue->still_us >= STILL_TIMEOUT_US);
}

struct ibv_wc queue_take_flush(struct queue *queue)
{
	struct ibv_send_wr first;

	backlog_peek(&queue->backlog, &first, 1);
	struct ibv_wc flush = {.wr_id = first.wr_id, .status = queue->next_failure, .qp_num = queue->qp_num};

	flush.opcode = queue->is_send ? IBV_WC_SEND : IBV_WC_RECV;
	queue->next_failure = IBV_WC_WR_FLUSH_ERR;
	backlog_drop_first(&queue->backlog);
	return flush;
}

bool queue_needs_watching(const struct queue *queue)
{
	return queue->backlog.count || queue->may_miss_flush;
}

bool queue_stands_still(const struct queue *queue)
{
	return queue->backlog.count && queue->head == queue->head_when_looked_at;
}

void queue_look_at(struct queue *queue, long since_last_us)
{
	if (queue->head != queue->head_when_looked_at)
		queue->still_us = 0;
	else if (queue->still_us < STILL_TIMEOUT_US)
		queue->still_us += since_last_us;
	queue->head_when_looked_at = queue->head;
	if (queue->may_miss_flush && queue->still_us >= MISSED_FLUSH_US && !queue->is_held) {
		queue->may_miss_flush = false;
		if (is_in_error(queue))
			move_to_error(queue);
	}
}
