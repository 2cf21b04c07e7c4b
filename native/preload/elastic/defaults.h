// What holds with no daemon. write_defaults.py has written this, so change its sources and not this file.
#pragma once

#include "driver.h"

#define MIN_SEND_WR 16
#define MIN_RECV_WR 48

// clang-format off
static const struct provider {
	const char *prefix;
	struct driver driver;
} PROVIDERS[] = {
	{"libmlx5", {false, true, true, false}},
	{"libmlx4", {false, true, true, false}},
	{"libirdma", {false, true, true, false}},
	{"libbnxt_re", {false, false, false, false}},
	{"libmana", {false, true, false, true}},
	{"libefa", {false, true, true, false}},
	{"librxe", {true, true, true, false}},
	{"libvmw_pvrdma", {false, true, true, true}},
	{"libhfi1verbs", {true, true, true, true}},
	{"libipathverbs", {true, true, true, true}},
	{"libsiw", {true, true, true, false}},
	{"libionic", {false, false, false, false}},
	{"", {false, true, true, false}},
};
// clang-format on
