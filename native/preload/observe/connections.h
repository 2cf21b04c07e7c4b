// Where each QP is connected to, so that its first failed completion can be told with its peer.
#pragma once

#include "context.h"

// Around ibv_modify_qp. Each leaves errno alone.
void connection_changing(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask);
void connection_changed(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask, int error);
void connection_forget(const struct ibv_context *verbs, uint32_t qp_num);

// No lock of a CQ's may be held.
void connection_failed(const struct ibv_context *verbs, uint32_t qp_num, enum ibv_wc_status status);

static inline int connections_look_at(const struct ibv_context *verbs, const struct ibv_wc *completions, int count)
{
	for (int at = 0; at < count; at++)
		if (completions[at].status != IBV_WC_SUCCESS)
			connection_failed(verbs, completions[at].qp_num, completions[at].status);
	return count;
}
