// What this process holds, and what the daemon has yet to hear of it.
//
// Under a quota, whatever is made is first taken from a spare amount that the daemon has leased to us. It is then
// promised until the daemon has been told of it. The spare amount goes back with a report, unless it is in use.
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "threads.h"

struct amount {
	uint64_t qps, bytes;
};

struct device {
	char name[IBV_SYSFS_NAME_MAX]; // Safe in JSON and on a terminal.
	uint64_t regions, region_bytes;
};

// A QP as the device has it.
struct rung {
	uint32_t send_wr, recv_wr, inline_bytes;
	uint64_t price_bytes;
};

struct made_qp {
	struct device *device;
	struct ibv_qp_cap asked;
	struct rung rung;
	int error; // Of the first try, if that failed.
	bool met_quota;
};

struct booked_region {
	struct device *device;
	uint64_t bytes;
	unsigned int forks; // What a parent has made is not its child's.
};

// It rings when there is something to report.
extern struct alarm accounting_changed;

// NULL if there are too many.
struct device *accounting_device(const char *name);

// False if the spare amount is too small.
bool accounting_take(struct amount need);
void accounting_take_anyway(struct amount need);
void accounting_give_back(struct amount taken);

// Their price must have been taken. NULL if there is no memory, and the price is then given back.
struct booked_qp *accounting_add_qp(const struct made_qp *made);
void accounting_remove_qp(struct booked_qp *qp);
struct booked_region accounting_add_region(struct device *device, uint64_t bytes);
void accounting_remove_region(struct booked_region region);

void accounting_write_caps(const struct ibv_qp_cap *caps);
// Adds a batch of changes to the call that is begun. False if more are left.
bool accounting_write_report(bool may_keep_spare);
// `is_granted`: it answers a need, and its spare amount comes on top of that.
void accounting_read_lease(const char *reply, bool is_granted);
bool accounting_is_limited(void);
// The daemon has forgotten us, or is about to.
void accounting_start_over(bool keeps_quota);
void accounting_empty_in_child(void);
