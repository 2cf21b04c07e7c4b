// Completions that wait for the program, in their order.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

// The slots that polling a completion frees: those of the elastic queue with this prefix, before this running number.
struct slots {
	uint64_t id_prefix, end;
};

struct kept_completion {
	struct ibv_wc completion;
	struct slots slots;
};

struct software_cq {
	struct kept_completion *items;
	size_t first, count, capacity;
};

// For that many more. False if there is no memory.
bool software_cq_make_room(struct software_cq *kept, size_t more);
void software_cq_add(struct software_cq *kept, struct ibv_wc completion, struct slots slots);
struct kept_completion software_cq_take(struct software_cq *kept);
void software_cq_drop_of_qp(struct software_cq *kept, uint32_t qp_num);
