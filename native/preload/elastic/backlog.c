#include "backlog.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "requests.h"

struct slot {
	uint32_t next;
	int num_sge;
	uint64_t wr_id;
};

// It follows the slot of a send. Then comes the scatter list, with any inline data behind its first piece; or a bind.
struct operation {
	enum ibv_wr_opcode opcode;
	unsigned int send_flags;
	__be32 imm_data;
	__typeof__(((struct ibv_send_wr *)NULL)->wr) remote;
};

struct bind {
	struct ibv_mw window; // Providers read its key at the post, and the program changes that afterwards.
	__typeof__(((struct ibv_send_wr *)NULL)->bind_mw) request;
};

bool backlog_make(struct backlog *backlog, bool is_send, uint32_t capacity, uint32_t max_sge, uint32_t max_inline)
{
	size_t list_bytes = max_sge * sizeof(struct ibv_sge);
	size_t inline_bytes = sizeof(struct ibv_sge) + roundup((size_t)max_inline, sizeof(uint64_t));
	size_t send_bytes = sizeof(struct operation) + MAX(MAX(list_bytes, inline_bytes), sizeof(struct bind));

	*backlog = (struct backlog){NULL, sizeof(struct slot) + (is_send ? send_bytes : list_bytes), capacity,
				    .is_send = is_send};
	void *slots = mmap(NULL, backlog_bytes(backlog), PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	backlog->slots = slots == MAP_FAILED ? NULL : slots;
	return backlog->slots;
}

size_t backlog_bytes(const struct backlog *backlog)
{
	return backlog->slot_bytes * backlog->capacity;
}

void backlog_free(struct backlog *backlog)
{
	if (backlog->slots)
		munmap(backlog->slots, backlog_bytes(backlog));
}

static struct slot *slot_at(const struct backlog *backlog, uint32_t index)
{
	return (struct slot *)(backlog->slots + index * backlog->slot_bytes);
}

static void *payload_of(const struct backlog *backlog, struct slot *slot)
{
	return (char *)(slot + 1) + (backlog->is_send ? sizeof(struct operation) : 0);
}

void backlog_add(struct backlog *backlog, const struct ibv_send_wr *wr)
{
	bool has_free_slot = backlog->count < backlog->touched;
	uint32_t index = has_free_slot ? backlog->first_free : backlog->touched++;
	struct slot *slot = slot_at(backlog, index);
	struct ibv_sge *pieces = payload_of(backlog, slot);

	if (has_free_slot)
		backlog->first_free = slot->next;
	*(backlog->count++ ? &slot_at(backlog, backlog->last)->next : &backlog->first) = index;
	backlog->last = index;
	*slot = (struct slot){0, wr->num_sge, wr->wr_id};
	if (backlog->is_send)
		*(struct operation *)(slot + 1) = (struct operation){wr->opcode, wr->send_flags, wr->imm_data, wr->wr};
	if (wr->opcode == IBV_WR_BIND_MW) {
		slot->num_sge = 0;
		*(struct bind *)pieces = (struct bind){*wr->bind_mw.mw, wr->bind_mw};
	} else if (request_is_inline(wr)) {
		slot->num_sge = request_gather(wr, (char *)(pieces + 1), pieces);
	} else if (wr->num_sge) {
		memcpy(pieces, wr->sg_list, (size_t)wr->num_sge * sizeof(*pieces));
	}
}

void backlog_peek(const struct backlog *backlog, struct ibv_send_wr *list, uint32_t most)
{
	struct ibv_send_wr *end = list + MIN(most, backlog->count);

	for (uint32_t index = backlog->first; list < end; list++) {
		struct slot *slot = slot_at(backlog, index);
		struct bind *bind = payload_of(backlog, slot);
		struct operation operation = backlog->is_send ? *(struct operation *)(slot + 1) : (struct operation){0};

		*list = (struct ibv_send_wr){slot->wr_id,
					     list + 1 < end ? list + 1 : NULL,
					     payload_of(backlog, slot),
					     slot->num_sge,
					     operation.opcode,
					     operation.send_flags,
					     .imm_data = operation.imm_data,
					     .wr = operation.remote};
		if (operation.opcode == IBV_WR_BIND_MW) {
			list->bind_mw = bind->request;
			list->bind_mw.mw = &bind->window;
		}
		index = slot->next;
	}
}

void backlog_drop_first(struct backlog *backlog)
{
	uint32_t index = backlog->first;

	backlog->first = slot_at(backlog, index)->next;
	slot_at(backlog, index)->next = backlog->first_free;
	backlog->first_free = index;
	backlog->count--;
}
