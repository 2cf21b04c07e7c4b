// Work requests: copying them, and handing them to the provider.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

bool request_is_inline(const struct ibv_send_wr *wr);
// ibv_bind_mw, in the form of a request. It goes to the provider alone.
bool request_is_bind_call(const struct ibv_send_wr *wr);
uint64_t request_bytes(const struct ibv_send_wr *wr);

void request_copy(struct ibv_send_wr *copy, const struct ibv_send_wr *wr);
// Copies its data to `bytes`, and makes `piece` point to that. Gives the length of that scatter list.
int request_gather(const struct ibv_send_wr *wr, char *bytes, struct ibv_sge *piece);

// Each posts an array, and leaves in `count` how many the provider has taken.
int requests_send(const struct ibv_context_ops *ops, struct ibv_qp *qp, struct ibv_send_wr *batch, uint32_t *count);
int requests_receive(const struct ibv_context_ops *ops, struct ibv_qp *qp, struct ibv_send_wr *batch, uint32_t *count);
