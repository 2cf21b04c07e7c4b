// Has the daemon record and explain a failed call, and prints its line. It leaves errno alone.
#pragma once

#include "accounting.h"

struct path {
	union ibv_gid peer_gid;
	uint16_t peer_lid, mtu;
	uint8_t port; // 0 if there is no path.
	uint8_t gid_index;
	bool has_grh;
};

struct failure {
	const char *call;
	struct device *device;
	int error;
	struct ibv_qp_cap asked; // The entries of a CQ or an SRQ are in max_recv_wr.
	uint64_t size_bytes;
	const void *address;
	bool met_quota, could_be_elastic;
	bool is_handled; // The program has been given something smaller, or has tried again with success.
	uint64_t mapping_bytes; // If it was a mapping of our own that failed.
	enum ibv_wc_status status; // Of a completion, in the place of an error.
	struct path path;
};

void tell_failure(struct failure failure);
