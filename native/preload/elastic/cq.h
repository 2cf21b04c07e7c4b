// A CQ that was made by the classic call, and so may serve elastic queues.
//
// It starts out plain: polls go to the provider with no lock. Its first elastic queue makes it mediated for good. From
// then on every poll takes its lock, and turns our ids back into the program's. That queue is attached only once the
// plain polls that are under way have ended, so none of them can meet an id of ours.
//
// A backlog must move even while the program does not poll. A thread then takes the device's completions, and keeps the
// program's in a software CQ, which polls empty first. A program that sleeps on a channel would not hear of those, so a
// wake-up QP has the device give a real event. The device's CQ is enlarged for our internal completions.
#pragma once

#include "observe/context.h"
#include "queue.h"
#include "software_cq.h"
#include "wakeup_qp.h"

struct cq {
	struct object object;
	struct context *context;
	struct ibv_cq *verbs;
	atomic_bool is_mediated;
	atomic_uint plain_polls; // Those that are under way.
	int asked_entries; // 0 unless it has fewer than the program asked for.

	// It guards all that follows but the last two, and the elastic queues.
	pthread_mutex_t lock;
	int cancel_state; // Of the thread that has it.

	int64_t promised_entries; // What the program may count on.
	int64_t internal_entries; // The most of ours that can be in it.
	int64_t depths; // Of all the queues on it, as the device has them.
	int64_t qps; // Counted once for each direction.
	bool has_direct_view, has_warned, has_overflowed;
	struct driver driver; // Known from its first elastic queue on.

	struct queue **queues; // By place. A free place is NULL.
	uint32_t queue_count, places, first_free_place, generation;
	struct queue *moved;
	struct software_cq kept;
	struct wakeup_qp wakeup;

	atomic_uint watched_in; // Which generation of forks has it on its list, or 0.
	LIST_ENTRY(cq) watch_link;
};

static inline struct cq *cq_of(const struct ibv_cq *verbs)
{
	return object_find(verbs, KIND_CQ);
}

// A provider may make system calls under it, and a thread that was cancelled in one would hold it for ever.
void cq_lock(struct cq *cq);
void cq_unlock(struct cq *cq);

// Every QP's queues are counted, with a `sign` of 1 or -1. The CQ may be NULL.
void cq_count_queue(struct cq *cq, int64_t depth, int sign);
// False if it cannot be given room for the queue's internal completions, or a wake-up QP.
bool cq_attach(struct cq *cq, struct queue *queue);
// For one that was cut. Its lock must not be held.
void cq_tell_of_overflow(struct cq *cq);
// Frees the queue.
void cq_detach(struct cq *cq, struct queue *queue);
