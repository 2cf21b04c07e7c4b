#include "requests.h"

#include <string.h>

bool request_is_inline(const struct ibv_send_wr *wr)
{
	bool has_data = wr->opcode <= IBV_WR_SEND_WITH_IMM || wr->opcode == IBV_WR_SEND_WITH_INV;

	return has_data && wr->send_flags & IBV_SEND_INLINE;
}

bool request_is_bind_call(const struct ibv_send_wr *wr)
{
	return wr->opcode == IBV_WR_BIND_MW && wr->bind_mw.mw->type == IBV_MW_TYPE_1 &&
	       wr->bind_mw.rkey == ibv_inc_rkey(wr->bind_mw.mw->rkey);
}

uint64_t request_bytes(const struct ibv_send_wr *wr)
{
	uint64_t bytes = 0;

	for (int at = 0; at < wr->num_sge; at++)
		bytes += wr->sg_list[at].length;
	return bytes;
}

// The struct has grown over the years, so an old program's may end before ours does.
void request_copy(struct ibv_send_wr *copy, const struct ibv_send_wr *wr)
{
	memcpy(copy, wr, offsetof(struct ibv_send_wr, qp_type));
	if (wr->opcode == IBV_WR_BIND_MW)
		copy->bind_mw = wr->bind_mw;
	copy->next = NULL;
}

int request_gather(const struct ibv_send_wr *wr, char *bytes, struct ibv_sge *piece)
{
	uint32_t length = 0;

	for (int at = 0; at < wr->num_sge; at++)
		if (wr->sg_list[at].length) {
			memcpy(bytes + length, (const void *)(uintptr_t)wr->sg_list[at].addr, wr->sg_list[at].length);
			length += wr->sg_list[at].length;
		}
	*piece = (struct ibv_sge){(uintptr_t)bytes, length, 0};
	return length > 0; // To mlx5, a piece of no bytes is one of 2 GiB.
}

int requests_send(const struct ibv_context_ops *ops, struct ibv_qp *qp, struct ibv_send_wr *batch, uint32_t *count)
{
	struct ibv_send_wr *bad = NULL;

	if (request_is_bind_call(batch)) {
		struct ibv_mw window = *batch->bind_mw.mw;
		int error = ops->bind_mw(
			qp, &window, &(struct ibv_mw_bind){batch->wr_id, batch->send_flags, batch->bind_mw.bind_info});

		*count = !error;
		return error;
	}
	for (uint32_t at = 1; at < *count; at++)
		batch[at - 1].next = &batch[at];
	int error = ops->post_send(qp, batch, &bad);

	// Soft-RoCE names none if it has queued them all and then failed to tell the kernel.
	if (error && bad)
		*count = (uint32_t)(bad - batch);
	return error;
}

int requests_receive(const struct ibv_context_ops *ops, struct ibv_qp *qp, struct ibv_send_wr *batch, uint32_t *count)
{
	for (uint32_t at = 0; at < *count; at++) {
		struct ibv_recv_wr receive = {batch[at].wr_id, NULL, batch[at].sg_list, batch[at].num_sge}, *bad;
		int error = ops->post_recv(qp, &receive, &bad);

		if (error) {
			*count = at;
			return error;
		}
	}
	return 0;
}
