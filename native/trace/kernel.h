// The members of vmlinux's types that are read. libbpf finds their places in the running kernel's BTF (CO-RE), so the
// order here means nothing. No type of a module is used: those of a vendor's drivers have no BTF.
#pragma once

#include <linux/types.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

// One object serves both architectures. What follows three underscores is no part of the name.
struct pt_regs___x86 {
	unsigned long di, si, dx, ax;
};
struct pt_regs___arm64 {
	__u64 regs[31];
};

struct list_head {
	struct list_head *next;
};
struct inode {
	__u32 i_rdev;
};
struct file {
	struct inode *f_inode;
};

struct fdtable {
	unsigned int max_fds;
	struct file **fd;
};
struct files_struct {
	struct fdtable *fdt;
};

struct kernfs_iattrs {
	struct {
		__u32 val;
	} ia_uid;
};
struct kernfs_node {
	const char *name;
	unsigned short mode;
	struct kernfs_iattrs *iattr;
};
struct cgroup_root {
	int hierarchy_id;
};
struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};
struct cgroup {
	struct cgroup_subsys_state self;
	int level;
	struct kernfs_node *kn;
	struct cgroup_root *root;
};
struct css_set {
	struct cgroup_subsys_state *subsys[1];
	struct cgroup *dfl_cgrp;
};

struct rdma_cgroup {
	struct cgroup_subsys_state css;
	struct list_head rpools;
};
struct rdmacg_device {
	char *name;
};
struct rdmacg_resource {
	int max;
	int usage;
};
struct rdmacg_resource_pool {
	struct rdmacg_device *device;
	struct rdmacg_resource resources[2];
	struct list_head cg_node;
};

struct rlimit {
	unsigned long rlim_cur, rlim_max;
};
struct signal_struct {
	struct rlimit rlim[16];
	struct {
		int counter;
	} live;
	int group_exit_code;
};
struct user_namespace {
	int level;
};
struct cred {
	struct {
		__u32 first_word; // Only the struct's place is asked for, since its members have changed.
	} cap_effective;
	struct user_namespace *user_ns;
};
struct mm_struct {
	struct {
		__s64 counter;
	} pinned_vm;
};
struct ns_common {
	unsigned int inum;
};
struct net {
	struct ns_common ns;
};
struct nsproxy {
	struct net *net_ns;
};
struct task_struct {
	int exit_code;
	struct files_struct *files;
	struct nsproxy *nsproxy;
	struct task_struct *group_leader;
	char comm[16];
	struct mm_struct *mm;
	struct signal_struct *signal;
	const struct cred *cred;
	struct css_set *cgroups;
};

#pragma clang attribute pop

enum cgroup_subsys_id { freezer_cgrp_id, memory_cgrp_id, pids_cgrp_id, rdma_cgrp_id };
enum bpf_func_id___kernel { BPF_FUNC_task_pt_regs___kernel };
