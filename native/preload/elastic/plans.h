// The sizes that a QP is tried with. The daemon adds its limits, floors and prices, if it is there.
#pragma once

#include "driver.h"
#include "observe/context.h"

#define MAX_RUNGS 64
#define UNKNOWN UINT32_MAX

struct limits {
	bool may_cut; // False if the operator has said so, or the device cannot bear it.
	uint32_t send_wr, recv_wr, sge, inline_bytes; // The most that the device takes, or UNKNOWN.
	uint32_t min_send_wr, min_recv_wr;
	struct driver driver;
};

struct plan {
	struct limits limits;
	size_t count;
	struct rung rungs[MAX_RUNGS];
};

// It is worked out once for each size.
void plan_for(const struct context *context, const struct ibv_qp_cap *asked, bool can_be_elastic, struct plan *plan);
// Each takes over from a reply what makes sense.
void plan_read_limits(const char *reply, struct limits *limits);
void plan_read_prices(const char *reply, struct plan *plan);
// From its limits. Every rung can carry what was asked.
void plan_rungs(struct plan *plan, const struct ibv_qp_cap *asked, uint32_t max_depth, uint32_t most_copied_bytes);
bool rung_is_elastic(const struct rung *rung, const struct ibv_qp_cap *asked);
