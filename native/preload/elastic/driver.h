// What an elastic QP must know of its driver.
#pragma once

#include <stdbool.h>

struct driver {
	// A software one frees a slot without being polled, and keeps a dead QP's completions.
	bool is_software;
	bool can_resize_cq;
	bool flush_gives_event;
	bool ignores_inline;
};
