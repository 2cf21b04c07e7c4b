#include "software_cq.h"

#include <stdlib.h>
#include <string.h>

bool software_cq_make_room(struct software_cq *kept, size_t more)
{
	size_t needed = kept->count + more;

	if (kept->first + needed > kept->capacity) {
		// With half of it free afterwards, moving them down is rare.
		if (2 * needed > kept->capacity) {
			struct kept_completion *items = realloc(kept->items, 2 * needed * sizeof(*items));

			if (!items)
				return false;
			kept->items = items;
			kept->capacity = 2 * needed;
		}
		memmove(kept->items, kept->items + kept->first, kept->count * sizeof(*kept->items));
		kept->first = 0;
	}
	return true;
}

void software_cq_add(struct software_cq *kept, struct ibv_wc completion, struct slots slots)
{
	kept->items[kept->first + kept->count++] = (struct kept_completion){completion, slots};
}

struct kept_completion software_cq_take(struct software_cq *kept)
{
	kept->count--;
	return kept->items[kept->first++];
}

void software_cq_drop_of_qp(struct software_cq *kept, uint32_t qp_num)
{
	size_t left = 0;

	for (size_t at = 0; at < kept->count; at++)
		if (kept->items[kept->first + at].completion.qp_num != qp_num)
			kept->items[kept->first + left++] = kept->items[kept->first + at];
	kept->count = left;
}
