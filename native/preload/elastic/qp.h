// A QP of the program's, elastic or not.
#pragma once

#include "cq.h"

enum direction { SEND, RECEIVE, DIRECTIONS };

struct qp {
	struct object object;
	struct context *context;
	struct booked_qp *booked;
	struct ibv_qp_cap asked;
	struct side {
		struct cq *cq; // NULL if it was not made by the classic call.
		int64_t depth; // As its CQ counts it.
		struct queue *queue; // NULL if this direction is left alone.
	} sides[DIRECTIONS];
	atomic_int asked_rnr_timer; // -1 until the program sets it.
};

static inline struct qp *qp_of(const struct ibv_qp *verbs)
{
	return object_find(verbs, KIND_QP);
}

static inline bool qp_is_elastic(const struct qp *qp)
{
	return qp && (qp->sides[SEND].queue || qp->sides[RECEIVE].queue);
}

// Lets go of all that the record has, and frees it.
void qp_free(struct qp *qp);
void qp_forget(struct object *object);
