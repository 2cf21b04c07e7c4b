// What `rdmactl run` has put in the environment.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/un.h>

struct settings {
	struct sockaddr_un socket;
	uint32_t inline_bytes, max_depth, ride_out_seconds; // 0 if not given.
	bool is_quiet;
};

const struct settings *settings(void);

// 0 for anything but decimal digits that fit.
uint32_t settings_number(const char *text);
