// One direction of an elastic QP: a shallow queue on the device, and a backlog behind it. Its CQ's lock guards it.
//
// Requests get running numbers as they go to the device, and the device sees that number, not the program's id. A queue
// completes in order, so one completion tells that every earlier request is done too, and how many slots are free.
// Those are refilled from the backlog. A program that signals rarely would never free a slot of the shallow queue, so
// we signal one send in every half of it. Such an internal completion is not shown, unless it has failed.
//
// The program may have `asked_depth` requests outstanding, wherever they are. Once a post has returned 0 the request
// must complete, so one that the device refuses later fails the QP, and a failed QP's backlog is flushed in order.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#include "backlog.h"
#include "driver.h"

// What the device sees as a request's id: a mark, a generation, the queue's place on its CQ, and a running number.
#define ID_MARK (UINT64_C(0xe1) << 56)
#define ID_NUMBER_BITS 24
#define ID_PLACE_BITS 20
#define ID_GENERATION_BITS 12
#define MAX_DEVICE_DEPTH (1U << (ID_NUMBER_BITS - 1))

static inline uint32_t place_in_id(uint64_t id)
{
	return (uint32_t)(id >> ID_NUMBER_BITS) % (1U << ID_PLACE_BITS);
}

struct queue_sizes {
	uint32_t asked_depth, depth;
	uint32_t max_sge;
	uint32_t max_inline, device_inline; // What lies between the two is copied to a block.
};

struct queue {
	struct ibv_qp *qp;
	const struct ibv_context_ops *ops;
	uint32_t qp_num;
	bool is_send, signals_all;
	struct driver driver;
	struct queue_sizes sizes;
	uint32_t signal_every; // 0: only the program signals.
	uint64_t id_prefix;

	// The requests on the device have the running numbers from `head` to just before `tail`.
	struct posted *posted;
	uint64_t head, tail;
	uint64_t polled; // The program has polled the completions of all before this.
	uint32_t unsignalled;
	struct ibv_mr *blocks; // One for each of them.

	struct backlog backlog;
	bool is_refused; // The provider has said that it has no room for the next request.

	bool is_held; // Its QP is being reset or destroyed.
	bool has_failed;
	enum ibv_wc_status next_failure;
	bool may_miss_flush;
	uint64_t head_when_looked_at;
	long still_us;
	bool has_moved; // It is on its CQ's list of those that may have room.
	struct queue *next_moved;
};

enum verdict { NOT_OURS, FOR_PROGRAM, INTERNAL };

// NULL if there is no memory, or it cannot be registered. If its backlog was to blame, `mapping_bytes` is that one's
// size.
struct queue *queue_new(struct ibv_qp *qp, const struct ibv_context_ops *ops, bool is_send, struct queue_sizes sizes,
			uint64_t *mapping_bytes);
void queue_free(struct queue *queue);
// As after a reset: it is empty, and has not failed.
void queue_clear(struct queue *queue);

// A receive is given as a send, with its id and its scatter list. On an error, `*list` is the first that was not taken.
int queue_post(struct queue *queue, struct ibv_send_wr **list);
bool queue_is_full(const struct queue *queue);
// Gives the completion the program's id.
enum verdict queue_complete(struct queue *queue, struct ibv_wc *completion);
void queue_refill(struct queue *queue);

// After a failure the backlog is flushed, once the device has flushed its own part.
bool queue_has_flush(const struct queue *queue);
struct ibv_wc queue_take_flush(struct queue *queue);

// For the thread that keeps backlogs moving.
bool queue_needs_watching(const struct queue *queue);
bool queue_stands_still(const struct queue *queue);
void queue_look_at(struct queue *queue, long since_last_us);
