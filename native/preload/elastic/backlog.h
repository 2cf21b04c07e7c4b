// Requests that wait for room on the device, in their order.
//
// All of its address space is taken when it is made, so a post within the promised depth cannot fail for want of that.
// A slot that was freed is used again first, so only as many pages are touched as its longest wait has needed.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

struct backlog {
	char *slots;
	size_t slot_bytes;
	uint32_t capacity, count;
	uint32_t first, last, first_free, touched;
	bool is_send;
};

// False if there is no address space. `backlog_bytes` then says how much it needed.
bool backlog_make(struct backlog *backlog, bool is_send, uint32_t capacity, uint32_t max_sge, uint32_t max_inline);
size_t backlog_bytes(const struct backlog *backlog);
void backlog_free(struct backlog *backlog);

// It keeps all that the program may change once its post has returned. A receive is given as a send.
void backlog_add(struct backlog *backlog, const struct ibv_send_wr *wr);
// Makes a list of up to `most` of the first, which lasts until they are dropped.
void backlog_peek(const struct backlog *backlog, struct ibv_send_wr *list, uint32_t most);
void backlog_drop_first(struct backlog *backlog);
