// What the BPF program tells rdmad-root of one call. daemon/rdmad/root/records.py has the same layout.
#pragma once

#include <linux/types.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#define MAX_ATTRIBUTES 16
#define MAX_PAYLOAD_BYTES 128
#define MAX_FULL_POOLS 16
#define MAX_HIERARCHIES 5
#define MAX_CGROUP_DEPTH 16
#define MAX_LEVELS ((__u64)MAX_HIERARCHIES * MAX_CGROUP_DEPTH)

// As a command: a failure of rdma_cm's, and a process's end.
#define CM_COMMAND 0xffff0000
#define EXIT_COMMAND 0xffff0001

// Calls with the same key are repeats of each other. Past a limit on records, fields are left at 0 from the end on.
struct repeat_key {
	__u32 uid;
	__u32 error;
	__u32 command; // The object's id in the upper half. In the lower the method's, or the old command's with
		       // 0x8000.
	__u32 pid;
	__u64 digest; // Of the arguments.
};

struct repeats {
	__u64 count; // It only rises. rdmad-root deletes the entry once it stands still.
	__u64 recorded_in_period;
};

// An rdma cgroup over the caller that is at a limit on some device.
struct full_pool {
	__u32 hierarchy;
	__u32 depth;
	__s32 limits[2]; // hca_handle, hca_object
	__s32 used[2];
	char device[64];
};

// One folder on the path of one of the caller's cgroups.
struct level {
	__u32 hierarchy;
	__u32 depth;
	__u32 owner_uid;
	__u32 mode;
	char name[160];
};

struct pinning {
	__u64 address;
	__u64 size_bytes;
	__u64 pages_before;
};

struct record {
	__u32 size_bytes; // It ends after its last level.
	__u32 device_number;
	__u64 time_ns; // Monotonic.
	struct repeat_key key;
	__u64 network_namespace;
	__u64 memlock_bytes[2]; // Soft and hard.
	__u64 pinned_pages;
	struct pinning pinning; // The call's last, if a probe on the pinning saw one.
	__u32 user_namespace_depth;
	__u32 capabilities; // The first 32.
	__u32 full_pool_count;
	__u32 level_count;
	char command_name[16];
	// The command as it is in the caller's memory, and the start of what each attribute points to. For rdma_cm
	// there are only two payloads: the peer's address, and the event with its status.
	__u8 header[sizeof(struct ib_uverbs_ioctl_hdr)];
	struct ib_uverbs_attr attributes[MAX_ATTRIBUTES];
	__u8 payloads[MAX_ATTRIBUTES][MAX_PAYLOAD_BYTES];
	struct full_pool full_pools[MAX_FULL_POOLS];
	struct level levels[MAX_LEVELS];
};

// A QP that was modified with success, or the end of a process. These are many, so they do not describe their caller,
// whose record of opening the device came before.
struct note {
	__u32 size_bytes;
	__u32 device_number;
	__u64 time_ns;
	__u32 uid;
	__u32 pid;
	__u32 command;
	__u32 wait_status;
	__u8 payload[MAX_PAYLOAD_BYTES]; // The command's own struct, or the firmware's.
};
