// Records each uverbs command that fails, each try to open a device, and rdma_cm's failures. It notes each change to a
// QP, and how each process that has used a device ends.
//
// A refused process is often dead within milliseconds, so all that explains its failure is read here, as the call
// returns. The command is copied as plain bytes from the caller's memory, where its layout is the kernel's frozen user
// ABI; daemon/rdmad/root/uverbs.py decodes it. The probes are plain kprobes. fexit and kprobe_multi cost less, but they
// hold on to the module that they probe, so that nobody could reload the drivers.
#include "kernel.h"
#include "record.h"

#include <linux/bpf.h>
#include <linux/errno.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_cm.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

// The kernel lets only such a program read memory.
char LICENSE[] SEC("license") = "GPL";

#define MEMLOCK 8 // RLIMIT_MEMLOCK
#define OLD_COMMAND 0x8000
#define RING_BYTES (4 << 20)
#define MAX_ENTRIES 16384
#define MAX_POOL_STEPS 256
#define PERIOD_SHIFT 30 // Of nanoseconds: about a second.
// Records in one period, for each errno. The rest are only counted.
#define MAX_OF_PROCESS 32
#define MAX_OF_USER 64
#define MAX_OF_USER_WHEN_BEHIND 2 // While the ring is half full, so that the other half is for those who fail rarely.
// Notes in one period. They are held back sooner than records, so that they crowd out none.
#define MAX_NOTES_OF_USER 65536
#define MAX_NOTES_WHEN_BEHIND 64

#define GET_CONTEXT (OLD_COMMAND | IB_USER_VERBS_CMD_GET_CONTEXT)
#define REG_MR (OLD_COMMAND | IB_USER_VERBS_CMD_REG_MR)
#define MODIFY_QP (OLD_COMMAND | IB_USER_VERBS_CMD_MODIFY_QP)
#define DEVX_MODIFY ((__u32)MLX5_IB_OBJECT_DEVX_OBJ << 16 | MLX5_IB_METHOD_DEVX_OBJ_MODIFY)
// ADDR_ERROR, ROUTE_ERROR, CONNECT_ERROR, UNREACHABLE and REJECTED
#define CM_FAILURES (1U << 1 | 1U << 3 | 1U << 6 | 1U << 7 | 1U << 8)

struct cm_event {
	__u32 id, event;
	__s32 status;
};

struct cm_failure {
	struct sockaddr_in6 peer;
	struct cm_event event;
};

struct call {
	struct file *file;
	void *command;
	__u64 number;
	struct pinning pinning;
};

struct spender {
	__u64 id;
	__u32 is_process;
	__u32 error;
};

struct spent {
	__u64 period;
	__u64 records;
};

#define MAP(name, kind, entries, key_type, value_type) \
	struct {                                       \
		__uint(type, kind);                    \
		__uint(max_entries, entries);          \
		__type(key, key_type);                 \
		__type(value, value_type);             \
	} name SEC(".maps") // NOLINT(bugprone-macro-parentheses)

MAP(calls, BPF_MAP_TYPE_LRU_HASH, MAX_ENTRIES, __u32, struct call); // Each thread's latest.
MAP(budgets, BPF_MAP_TYPE_LRU_HASH, MAX_ENTRIES, struct spender, struct spent);
MAP(repeats, BPF_MAP_TYPE_HASH, MAX_ENTRIES, struct repeat_key, struct repeats);
MAP(processes, BPF_MAP_TYPE_LRU_HASH, MAX_ENTRIES, __u32, __u32); // Those whose end is of interest.
MAP(cm_peers, BPF_MAP_TYPE_LRU_HASH, MAX_ENTRIES, __u64, struct sockaddr_in6); // By process and rdma_cm's id.
MAP(scratch, BPF_MAP_TYPE_PERCPU_ARRAY, 1, __u32, struct record);
MAP(lost, BPF_MAP_TYPE_ARRAY, 1, __u32, __u64);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, RING_BYTES);
} records SEC(".maps");

#define IS_X86 bpf_core_field_exists(((struct pt_regs___x86 *)0)->di)
// The verifier wants each read at a fixed place. The two comments in assembly keep the compiler from joining them.
#define REGISTER(context, on_x86, on_arm64)                                            \
	({                                                                             \
		__u64 value;                                                           \
		if (IS_X86) {                                                          \
			value = ((struct pt_regs___x86 *)(context))->on_x86;           \
			asm volatile("# x86" : "+r"(value));                           \
		} else {                                                               \
			value = ((struct pt_regs___arm64 *)(context))->regs[on_arm64]; \
			asm volatile("# arm64" : "+r"(value));                         \
		}                                                                      \
		value;                                                                 \
	})

static __always_inline struct task_struct *current(void)
{
	return (struct task_struct *)bpf_get_current_task();
}

static __always_inline __u64 pinned_pages(void)
{
	struct task_struct *task = current();
	return (__u64)BPF_CORE_READ(task, mm, pinned_vm.counter);
}

static __always_inline __u32 command_of(const void *command)
{
	struct {
		__u16 length, object, method, rest[9];
		struct ib_uverbs_attr first;
	} start = {0};

	bpf_probe_read_user(&start, sizeof(start), command);
	if (start.object == UVERBS_OBJECT_DEVICE && start.method == UVERBS_METHOD_INVOKE_WRITE &&
	    start.first.attr_id == UVERBS_ATTR_WRITE_CMD)
		return OLD_COMMAND | (start.first.data & IB_USER_VERBS_CMD_COMMAND_MASK);
	return (__u32)start.object << 16 | start.method;
}

// Gives a digest of the arguments. A library's harmless try must not hide the same call with other sizes.
static __always_inline __u64 copy_command(struct record *record, const void *command)
{
	const struct ib_uverbs_ioctl_hdr *header = (const void *)record->header;
	__u64 digest = 0;

	bpf_probe_read_user(record->header, sizeof(record->header), command);
	for (__u32 at = 0; at < MAX_ATTRIBUTES && at < header->num_attrs; at++) {
		struct ib_uverbs_attr *attribute = &record->attributes[at];
		__u64 *words = (__u64 *)record->payloads[at];
		__u64 size_bytes;

		bpf_probe_read_user(attribute, sizeof(*attribute), &((struct ib_uverbs_ioctl_hdr *)command)->attrs[at]);
		__builtin_memset(words, 0, MAX_PAYLOAD_BYTES);
		size_bytes = attribute->len;
		if (size_bytes > MAX_PAYLOAD_BYTES)
			size_bytes = MAX_PAYLOAD_BYTES;
		if (size_bytes > sizeof(attribute->data))
			bpf_probe_read_user(words, size_bytes, (void *)attribute->data);
		else
			words[0] = attribute->data;
#pragma unroll
		for (__u32 word = 0; word < MAX_PAYLOAD_BYTES / sizeof(*words); word++)
			digest = (digest ^ words[word]) * 0x100000001b3ULL + 1;
	}
	return digest | 1;
}

static __always_inline struct cgroup_subsys_state *state_in(struct css_set *set, __u64 controller)
{
	struct cgroup_subsys_state *state = NULL;

	bpf_probe_read_kernel(&state, sizeof(void *), (void **)&set->subsys + controller);
	return state;
}

// It is global so that the verifier goes through it once, and not at each use.
__noinline int add_path(__u64 address)
{
	struct cgroup *cgroup = (struct cgroup *)address;
	__u32 zero = 0, hierarchy = (__u32)BPF_CORE_READ(cgroup, root, hierarchy_id);
	struct record *record = bpf_map_lookup_elem(&scratch, &zero);

	for (int step = 0; record && step < MAX_CGROUP_DEPTH; step++) {
		__u64 at = *(volatile __u32 *)&record->level_count;
		struct kernfs_node *folder = BPF_CORE_READ(cgroup, kn);
		__u32 depth = (__u32)BPF_CORE_READ(cgroup, level);
		struct level *level;

		if (!depth || at >= MAX_LEVELS)
			break;
		level = &record->levels[at];
		level->hierarchy = hierarchy;
		level->depth = depth;
		level->owner_uid =
			BPF_CORE_READ(folder, iattr, ia_uid.val); // With no attributes it is root's, and this is 0.
		level->mode = BPF_CORE_READ(folder, mode);
		bpf_probe_read_kernel_str(level->name, sizeof(level->name), BPF_CORE_READ(folder, name));
		record->level_count++;
		cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
	}
	return 0;
}

static __always_inline void add_path_if_v1(struct cgroup_subsys_state *state)
{
	struct cgroup *cgroup = BPF_CORE_READ(state, cgroup);

	if (BPF_CORE_READ(cgroup, root, hierarchy_id))
		add_path((__u64)cgroup);
}

#define HAS_CONTROLLER(name) bpf_core_enum_value_exists(enum cgroup_subsys_id, name##_cgrp_id)
#define STATE_IN(set, name) state_in(set, bpf_core_enum_value(enum cgroup_subsys_id, name##_cgrp_id))

__noinline int add_pool_if_full(__u64 state_address, __u64 pool_address)
{
	struct rdmacg_resource_pool *pool = (struct rdmacg_resource_pool *)pool_address;
	struct cgroup_subsys_state *state = (struct cgroup_subsys_state *)state_address;
	__u32 zero = 0;
	struct record *record = bpf_map_lookup_elem(&scratch, &zero);
	struct full_pool *full;
	__u64 at;

	if (!record || !HAS_CONTROLLER(rdma))
		return 0;
	at = *(volatile __u32 *)&record->full_pool_count;
	if (at >= MAX_FULL_POOLS)
		return 0;
	full = &record->full_pools[at];
	full->limits[0] = BPF_CORE_READ(pool, resources[0].max);
	full->limits[1] = BPF_CORE_READ(pool, resources[1].max);
	full->used[0] = BPF_CORE_READ(pool, resources[0].usage);
	full->used[1] = BPF_CORE_READ(pool, resources[1].usage);
	if (full->used[0] < full->limits[0] && full->used[1] < full->limits[1])
		return 0;
	full->hierarchy = (__u32)BPF_CORE_READ(state, cgroup, root, hierarchy_id);
	full->depth = (__u32)BPF_CORE_READ(state, cgroup, level);
	bpf_probe_read_kernel_str(full->device, sizeof(full->device), BPF_CORE_READ(pool, device, name));
	record->full_pool_count++;
	return 0;
}

// From the caller's own cgroup upwards, as the kernel charges them. Each has a list with a pool for each device.
static __always_inline void add_full_pools(struct cgroup_subsys_state *state)
{
	struct list_head *head = &((struct rdma_cgroup *)state)->rpools, *node = head;
	__u64 node_offset = (__u64) & ((struct rdmacg_resource_pool *)0)->cg_node;

	for (int step = 0; step < MAX_POOL_STEPS; step++) {
		node = BPF_CORE_READ(node, next);
		if (node && node != head) {
			add_pool_if_full((__u64)state, (__u64)node - node_offset);
			continue;
		}
		state = BPF_CORE_READ(state, parent);
		if (!state)
			break;
		node = head = &((struct rdma_cgroup *)state)->rpools;
	}
}

static __always_inline void describe_caller(struct record *record)
{
	struct task_struct *task = current();
	struct css_set *set = BPF_CORE_READ(task, cgroups);
	const struct cred *cred = BPF_CORE_READ(task, cred);
	struct task_struct *leader = BPF_CORE_READ(task, group_leader);

	record->memlock_bytes[0] = BPF_CORE_READ(task, signal, rlim[MEMLOCK].rlim_cur);
	record->memlock_bytes[1] = BPF_CORE_READ(task, signal, rlim[MEMLOCK].rlim_max);
	record->pinned_pages = pinned_pages();
	record->network_namespace = BPF_CORE_READ(task, nsproxy, net_ns, ns.inum);
	record->user_namespace_depth = (__u32)BPF_CORE_READ(cred, user_ns, level);
	bpf_probe_read_kernel(&record->capabilities, sizeof(record->capabilities), &cred->cap_effective);
	bpf_probe_read_kernel_str(record->command_name, sizeof(record->command_name), &leader->comm);
	record->level_count = record->full_pool_count = 0;
	add_path((__u64)BPF_CORE_READ(set, dfl_cgrp));
	// On cgroup v1, Slurm always uses the first, PBS the second, and systemd the third. Containers use all.
	if (HAS_CONTROLLER(freezer))
		add_path_if_v1(STATE_IN(set, freezer));
	if (HAS_CONTROLLER(memory))
		add_path_if_v1(STATE_IN(set, memory));
	if (HAS_CONTROLLER(pids))
		add_path_if_v1(STATE_IN(set, pids));
	if (HAS_CONTROLLER(rdma)) {
		add_path_if_v1(STATE_IN(set, rdma));
		if (record->key.error == EAGAIN)
			add_full_pools(STATE_IN(set, rdma));
	}
}

static __always_inline void count_lost(void)
{
	__u32 zero = 0;
	__u64 *count = bpf_map_lookup_elem(&lost, &zero);

	if (count)
		__sync_fetch_and_add(count, 1);
}

// Gives how many it had spent before in this period.
static __always_inline __u64 spend(struct spender *who, __u64 period, __u64 records)
{
	struct spent *spent = bpf_map_lookup_elem(&budgets, who), fresh = {period, records};
	__u64 before;

	if (!spent || spent->period != period) {
		if (records)
			bpf_map_update_elem(&budgets, who, &fresh, BPF_ANY);
		return 0;
	}
	before = spent->records;
	spent->records += records;
	return before;
}

static __always_inline void count_without_record(struct repeat_key key, int has_had_one)
{
	struct repeats none = {0}, *counted;

	key.digest = 0;
	key.pid = has_had_one ? key.pid : 0;
	// Only a handler gives these. With any other, a caller could make up commands until the table was full.
	if (key.error != ENOMEM && key.error != EAGAIN && key.error != EPERM)
		key.command = 0;
	bpf_map_update_elem(&repeats, &key, &none, BPF_NOEXIST);
	counted = bpf_map_lookup_elem(&repeats, &key);
	if (counted)
		__sync_fetch_and_add(&counted->count, 1);
	else
		count_lost();
}

// Most pods run as root, so each cgroup of root's counts as a user.
static __always_inline __u64 user_id(__u32 uid)
{
	struct task_struct *task = current();
	return uid ? uid : (__u64)BPF_CORE_READ(task, cgroups);
}

// False if the call is only counted.
static __always_inline int deserves_record(struct repeat_key *key)
{
	__u64 period = bpf_ktime_get_ns() >> PERIOD_SHIFT, of_process, most;
	struct repeats *repeated = bpf_map_lookup_elem(&repeats, key), first = {0, period};
	struct spender process = {key->pid, 1, key->error};
	struct spender user = {user_id(key->uid), 0, key->error};

	if (repeated && repeated->recorded_in_period == period) {
		__sync_fetch_and_add(&repeated->count, 1);
		return 0;
	}
	most = bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) > RING_BYTES / 2 ? MAX_OF_USER_WHEN_BEHIND : MAX_OF_USER;
	of_process = spend(&process, period, 0);
	if (of_process >= MAX_OF_PROCESS || spend(&user, period, 1) >= most) {
		if (key->error)
			count_without_record(*key, of_process > 0);
		return 0;
	}
	spend(&process, period, 1);
	if (repeated)
		repeated->recorded_in_period = period;
	else
		bpf_map_update_elem(&repeats, key, &first, BPF_NOEXIST);
	return 1;
}

static __always_inline __u64 copy_cm_failure(struct record *record, const struct cm_failure *failure)
{
	const __u32 *words = failure->peer.sin6_addr.in6_u.u6_addr32;

	__builtin_memcpy(record->payloads[0], &failure->peer, sizeof(failure->peer));
	__builtin_memcpy(record->payloads[1], &failure->event.event, 2 * sizeof(__u32));
	// An IPv4 address lies where the flow label would.
	return (__u64)(failure->peer.sin6_flowinfo ^ words[2] ^ words[3]) << 32 | (__u32)failure->event.status << 1 | 1;
}

// `of_cm` is NULL for a uverbs command.
static __always_inline int record_call(const struct call *call, __u32 error, const struct cm_failure *of_cm)
{
	__u64 ids = bpf_get_current_pid_tgid(), levels, size_bytes;
	__u32 zero = 0;
	struct record *record;
	struct file *file;

	record = bpf_map_lookup_elem(&scratch, &zero);
	if (!record)
		return 0;
	file = call->file;
	record->device_number = BPF_CORE_READ(file, f_inode, i_rdev);
	record->key = (struct repeat_key){(__u32)bpf_get_current_uid_gid(), error, (__u32)call->number,
					  (__u32)(ids >> 32), 0};
	record->key.digest = of_cm ? copy_cm_failure(record, of_cm)
				   : copy_command(record, call->command) + 2ULL * record->device_number;
	if (!error) // A process's opening of one device tells as much as that of the next.
		record->key.digest = 1;
	if (!deserves_record(&record->key))
		return 0;
	record->time_ns = bpf_ktime_get_ns();
	record->pinning = call->pinning;
	describe_caller(record);
	levels = *(volatile __u32 *)&record->level_count;
	if (levels > MAX_LEVELS)
		return 0;
	size_bytes = __builtin_offsetof(struct record, levels) + levels * sizeof(struct level);
	record->size_bytes = (__u32)size_bytes;
	if (bpf_ringbuf_output(&records, record, size_bytes, 0))
		count_lost();
	return 0;
}

static __always_inline void watch_process(void)
{
	__u32 pid = (__u32)(bpf_get_current_pid_tgid() >> 32);

	if (!bpf_map_lookup_elem(&processes, &pid))
		bpf_map_update_elem(&processes, &pid, &pid, BPF_ANY);
}

static __always_inline int send_note(struct note *note)
{
	__u32 uid = (__u32)bpf_get_current_uid_gid();
	struct spender user = {user_id(uid), 0, note->command};
	int is_behind = bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) > RING_BYTES / 4;

	note->size_bytes = sizeof(*note);
	note->time_ns = bpf_ktime_get_ns();
	note->uid = uid;
	note->pid = (__u32)(bpf_get_current_pid_tgid() >> 32);
	if (spend(&user, note->time_ns >> PERIOD_SHIFT, 1) >= (is_behind ? MAX_NOTES_WHEN_BEHIND : MAX_NOTES_OF_USER) ||
	    bpf_ringbuf_output(&records, note, sizeof(*note), 0))
		count_lost();
	return 0;
}

static __always_inline int note_change(const struct call *call)
{
	struct file *file = call->file;
	struct note note = {.device_number = BPF_CORE_READ(file, f_inode, i_rdev), .command = (__u32)call->number};
	__u16 wanted = call->number == MODIFY_QP ? UVERBS_ATTR_CORE_IN : MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN;
	struct ib_uverbs_attr attribute;

	for (int at = 0; at < MAX_ATTRIBUTES; at++) {
		bpf_probe_read_user(&attribute, sizeof(attribute),
				    &((struct ib_uverbs_ioctl_hdr *)call->command)->attrs[at]);
		if (attribute.attr_id == wanted)
			break;
	}
	if (attribute.attr_id != wanted ||
	    bpf_probe_read_user(note.payload, sizeof(struct ib_uverbs_modify_qp), (void *)attribute.data))
		return 0;
	watch_process();
	return send_note(&note);
}

static __always_inline void keep_call(const struct call *call)
{
	__u32 thread = (__u32)bpf_get_current_pid_tgid();
	struct call *latest = bpf_map_lookup_elem(&calls, &thread);

	// An entry is used again, since making one costs more than all the rest.
	if (latest)
		*latest = *call;
	else
		bpf_map_update_elem(&calls, &thread, call, BPF_ANY);
}

static __always_inline struct call *kept_call(void)
{
	__u32 thread = (__u32)bpf_get_current_pid_tgid();

	return bpf_map_lookup_elem(&calls, &thread);
}

// From Linux 5.15 on, a probe can see the arguments of the system call that it is in.
#define SEES_SYSTEM_CALL bpf_core_enum_value_exists(enum bpf_func_id___kernel, BPF_FUNC_task_pt_regs___kernel)

// Only older kernels need this probe.
SEC("kprobe")
int on_command(void *context)
{
	keep_call(&(struct call){(struct file *)REGISTER(context, di, 0), (void *)REGISTER(context, dx, 2), 0, {0}});
	return 0;
}

static __always_inline struct call this_call(void)
{
	struct call call = {0}, *kept;

	if (SEES_SYSTEM_CALL) {
		void *registers = (void *)bpf_task_pt_regs(bpf_get_current_task_btf());

		call.command = (void *)REGISTER(registers, dx, 2);
	} else {
		kept = kept_call();
		if (kept)
			call = *kept;
	}
	call.number = command_of(call.command);
	return call;
}

static __always_inline struct file *file_of_system_call(void)
{
	void *registers = (void *)bpf_task_pt_regs(bpf_get_current_task_btf());
	struct task_struct *task = current();
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	__u32 descriptor = (__u32)REGISTER(registers, di, 0);
	struct file *file = NULL;

	if (descriptor < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof(void *), BPF_CORE_READ(table, fd) + descriptor);
	return file;
}

// For each function that pins by address. Only this tells how much a queue needed. A region's command says it.
SEC("kprobe")
int on_pinning(void *context)
{
	struct call call = this_call();

	if (call.number != REG_MR) {
		call.pinning = (struct pinning){REGISTER(context, si, 1), REGISTER(context, dx, 2), pinned_pages()};
		keep_call(&call);
	}
	return 0;
}

SEC("kretprobe")
int on_return(void *context)
{
	__u32 error = (__u32)-REGISTER(context, ax, 0);
	struct call call = this_call(), *kept = call.number == REG_MR ? NULL : kept_call();
	int opens = call.number == UVERBS_METHOD_GET_CONTEXT || call.number == GET_CONTEXT;

	if (kept) {
		call.pinning = kept->pinning;
		kept->pinning = (struct pinning){0};
	}
	if (!call.command || !(error || opens || call.number == MODIFY_QP || call.number == DEVX_MODIFY))
		return 0;
	if (SEES_SYSTEM_CALL)
		call.file = file_of_system_call();
	if (opens) {
		watch_process();
		record_call(&call, 0, NULL);
	}
	if (error)
		return record_call(&call, error, NULL);
	return opens ? 0 : note_change(&call);
}

// rdma_cm's commands come by write(2), and most of its failures as events, which do not name the peer.
SEC("kprobe")
int on_cm_command(void *context)
{
	keep_call(&(struct call){
		(struct file *)REGISTER(context, di, 0), (void *)REGISTER(context, si, 1), CM_COMMAND, {0}});
	return 0;
}

SEC("kretprobe")
int on_cm_return(void *context)
{
	__s64 result = (__s64)REGISTER(context, ax, 0);
	__u64 process = bpf_get_current_pid_tgid() >> 32 << 32, key;
	struct call *call = kept_call();
	struct cm_failure failure = {0};
	struct rdma_ucm_cmd_hdr header;
	struct sockaddr_in6 *peer;
	void *body, *response;

	if (!call || call->number != CM_COMMAND || bpf_probe_read_user(&header, sizeof(header), call->command))
		return 0;
	body = (struct rdma_ucm_cmd_hdr *)call->command + 1;
	if (header.cmd == RDMA_USER_CM_CMD_RESOLVE_ADDR || header.cmd == RDMA_USER_CM_CMD_RESOLVE_IP) {
		struct rdma_ucm_resolve_ip *old = header.cmd == RDMA_USER_CM_CMD_RESOLVE_IP ? body : NULL;
		struct rdma_ucm_resolve_addr *new = body;

		bpf_probe_read_user(&failure.peer, sizeof(failure.peer), old ? (void *)&old->dst_addr : &new->dst_addr);
		bpf_probe_read_user(&failure.event.id, sizeof(__u32), old ? &old->id : &new->id);
		key = process | failure.event.id;
		bpf_map_update_elem(&cm_peers, &key, &failure.peer, BPF_ANY);
	} else if (header.cmd == RDMA_USER_CM_CMD_GET_EVENT && result >= 0) {
		bpf_probe_read_user(&response, sizeof(response), body);
		bpf_probe_read_user(&failure.event, sizeof(failure.event),
				    &((struct rdma_ucm_event_resp *)response)->id);
		key = process | failure.event.id;
		peer = bpf_map_lookup_elem(&cm_peers, &key);
		if (!peer || failure.event.event >= 32 || !(CM_FAILURES >> failure.event.event & 1))
			return 0;
		failure.peer = *peer;
		result = failure.event.status < 0 ? failure.event.status : -ECONNREFUSED;
	} else {
		return 0;
	}
	return result < 0 ? record_call(call, (__u32)-result, &failure) : 0;
}

// It fires for each thread, before the process's QPs are destroyed, and so before any peer can notice.
SEC("raw_tracepoint")
int on_exit(void *context __attribute__((unused)))
{
	__u32 pid = (__u32)(bpf_get_current_pid_tgid() >> 32);
	struct task_struct *task = current();
	struct note note = {.command = EXIT_COMMAND};

	if (!bpf_map_lookup_elem(&processes, &pid) || BPF_CORE_READ(task, signal, live.counter) ||
	    bpf_map_delete_elem(&processes, &pid))
		return 0;
	note.wait_status = (__u32)BPF_CORE_READ(task, signal, group_exit_code);
	if (!note.wait_status)
		note.wait_status = (__u32)BPF_CORE_READ(task, exit_code);
	return send_note(&note);
}
