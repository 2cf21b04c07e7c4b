// Makes a CQ give a real event, for completions that only we have.
//
// The wake-up QP is a QP that stays in the error state, so a send on it is flushed at once. The program gets and
// acknowledges that event like any other.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

struct wakeup_qp {
	struct ibv_qp *qp;
	uint32_t qp_num;
	bool is_posted; // Its completion has not been polled yet.
};

bool wakeup_qp_make(struct wakeup_qp *wakeup, struct ibv_cq *cq);
void wakeup_qp_destroy(struct wakeup_qp *wakeup);
void wakeup_qp_post(struct wakeup_qp *wakeup, const struct ibv_context_ops *ops);
// True if the completion is the wake-up QP's.
bool wakeup_qp_complete(struct wakeup_qp *wakeup, const struct ibv_wc *completion);
