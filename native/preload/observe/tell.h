// Has the daemon record and explain a failed call, and prints its line. It leaves errno alone.
#pragma once

#include "accounting.h"

struct failure {
	const char *call;
	struct device *device;
	int error;
	struct ibv_qp_cap asked; // The entries of a CQ or an SRQ are in max_recv_wr.
	uint64_t size_bytes;
	const void *address;
	bool met_quota, could_be_elastic;
	bool is_handled; // The program has been given something smaller.
	uint64_t mapping_bytes; // If it was a mapping of our own that failed.
};

void tell_failure(struct failure failure);
