"""The bpftrace program.

A refused process is often dead within milliseconds, so all that explains its refusal is read in the kernel. Only calls
that make objects are probed. The probes are plain kprobes. fexit and kprobe_multi cost less, but on Linux 6.12 both
hold on to the module that they probe, so that nobody could reload or replace the drivers.

`%{type.member}` stands for an offset from the kernel's BTF. bpftrace could follow the types itself, but takes several
times as long to start then. The few bare offsets are in structs of the RDMA modules, which may have no BTF.
"""

import errno
import re
import resource
from collections.abc import Callable

# What the program calls an object is its number in `enum uverbs_default_objects`, plus one.
CALLS = {
    1: "ibv_open_device",
    2: "ibv_alloc_pd",
    4: "ibv_create_cq",
    5: "ibv_create_qp",
    6: "ibv_create_srq",
    7: "ibv_create_ah",
    8: "ibv_reg_mr",
    9: "ibv_alloc_mw",
}
OTHER_CALL = "driver_object"  # Such as those of DEVX.

# In each second, for each user and errno. For root that is for each cgroup, since most pods run as root.
MAX_RECORDS = 64
MAX_NAME_BYTES = 160
MAX_CGROUP_DEPTH = 16
MAX_DEVICES_OF_ONE_CGROUP = 128

CHARGE_SYMBOL = "rdmacg_try_charge"
_HANDLERS = re.compile(
    r"ib_uverbs_(get_context|alloc_pd|(re)?reg_mr|(ex_)?create_(cq|qp)|create_x?srq|open_qp"
    r"|handler_UVERBS_METHOD_(GET_CONTEXT|(CQ|QP|SRQ)_CREATE|REG_MR|REG_DMABUF_MR|DM_MR_REG))"
)
# By their modules.
_CQ_MAKERS = {
    "bnxt_re": "bnxt_re_create_cq",
    "efa": "efa_create_cq",
    "erdma": "erdma_create_cq",
    "hns_roce_hw_v2": "hns_roce_create_cq",
    "irdma": "irdma_create_cq",
    "mana_ib": "mana_ib_create_cq",
    "mlx4_ib": "mlx4_ib_create_cq",
    "mlx5_ib": "mlx5_ib_create_cq",
    "rdma_rxe": "rxe_create_cq",
    "rdmavt": "rvt_create_cq",
    "siw": "siw_create_cq",
    "vmw_pvrdma": "pvrdma_create_cq",
}
PROBED_MODULES = ("ib_uverbs", *_CQ_MAKERS)

# A call that succeeds pays for each use of a map, so all that is known of one is a single entry of @calls:
#   0 the object, 1 its device, 2 to 4 the size and address of the last pinning and the pages pinned before it,
#   5 to 7 the members of ib_qp_cap, two to a word.
# A report looks it up anew for each, since a copy would not fit on BPF's stack beside the names.
_ALWAYS = """
// Each context and object is charged as its making begins, whether or not a cgroup has limits. For an object, arg0 is
// ib_uobject.cg_obj, and the offsets lead to ib_uobject.uapi_object and on to its id.
kprobe:rdmacg_try_charge {
  $object = arg2 & 1 ? (uint64)*(uint32 *)(*(uint64 *)(arg0 + 40) + 20) + 1 : (uint64)1;
  $none = (uint64)0;
  @calls[tid] = ($object, (uint64)arg1, $none, $none, $none, $none, $none, $none);
}

%{handlers} {
  $object = @calls[tid].0;
  $errno = (uint64)(0 - retval) & 0xffffffff;
  if ($object == 1 || ($object != 0 && $errno != 0)) {
    %{report}
  }
  delete(@calls[tid]);
}

// Repeats are counted in two maps in turn, so that none is lost between the printing and the clearing.
interval:s:1 {
  @turn = 1 - @turn;
  if (@turn) { print(@repeats0); clear(@repeats0); } else { print(@repeats1); clear(@repeats1); }
  clear(@seen);
  clear(@spent);
  if (!@is_ready) { @is_ready = 1; printf("ready"); }
}

// A call whose handler is not probed leaves its entry behind.
interval:s:60 { clear(@calls); }
"""

# The newer calls are charged before their handler is reached, and some kinds of object have no handler that is probed.
# A charge that fails is undone up to the cgroup that was full. One that is given back later names no such cgroup.
_FAILED_CHARGE = """
kprobe:rdmacg_uncharge_hierarchy /arg2 != 0 && @calls[tid].0 != 0/ {
  $object = @calls[tid].0;
  $errno = (uint64)%{eagain};
  %{report_with_full_cgroup}
  delete(@calls[tid]);
}
"""

_FULL_CGROUP = """
$head = arg2 + %{rdma_cgroup.rpools};
$node = *(uint64 *)$head;
$pools = 0;
while ($pools < %{max_pools} && $node != $head) {
  if (*(uint64 *)($node - %{rdmacg_resource_pool.cg_node} + %{rdmacg_resource_pool.device}) == arg1) { break; }
  $node = *(uint64 *)$node;
  $pools++;
}
if ($pools < %{max_pools} && $node != $head) {
  $counts = $node - %{rdmacg_resource_pool.cg_node} + %{rdmacg_resource_pool.resources} + 8 * (arg3 & 1);
  $full = *(uint64 *)(arg2 + %{cgroup_subsys_state.cgroup});
  printf("full %d %d %d %d %d %d", tid, *(int32 *)(*(uint64 *)($full + %{cgroup.root}) + %{cgroup_root.hierarchy_id}),
    *(int32 *)($full + %{cgroup.level}), arg3 & 1, *(uint32 *)$counts, *(uint32 *)($counts + 4));
}
"""

# The verifier goes through this once for each probe, so it is written out only for the hierarchies that the host has.
_PATH = """
$hierarchy = *(int32 *)(*(uint64 *)($cgroup + %{cgroup.root}) + %{cgroup_root.hierarchy_id});
$steps = 0;
while ($steps < %{max_depth}) {
  $level = *(int32 *)($cgroup + %{cgroup.level});
  if ($level == 0) { break; }
  $folder = *(uint64 *)($cgroup + %{cgroup.kn});
  // With no attributes it is root's, and the failed read gives 0.
  printf("cgroup %d %d %d %u %d %s", tid, $hierarchy, $level,
    *(uint32 *)(*(uint64 *)($folder + %{kernfs_node.iattr}) + %{kernfs_iattrs.ia_uid}),
    *(uint16 *)($folder + %{kernfs_node.mode}), str(*(uint64 *)($folder + %{kernfs_node.name})));
  $cgroup = *(uint64 *)(*(uint64 *)($cgroup + %{cgroup_subsys_state.parent}) + %{cgroup_subsys_state.cgroup});
  $steps++;
}
"""
_IN_V2 = "$cgroup = *(uint64 *)($set + %{css_set.dfl_cgrp});"
_IN_V1 = """$cgroup = *(uint64 *)(*(uint64 *)($set + %{css_set.subsys} + 8 * %{cgroup_subsys_id.NAME_cgrp_id})
  + %{cgroup_subsys_state.cgroup});"""
# On cgroup v1, Slurm always uses the first, PBS the second, and systemd the third. Containers use all.
_V1_CONTROLLERS = ("freezer", "memory", "pids", "rdma")

# The last line of a record is the call's. Any text in a line comes last.
# A failure with other depths is no repeat: a library's harmless tries must not hide the call that then kills it.
_REPORT = """
$task = (uint64)curtask;
$set = *(uint64 *)($task + %{task_struct.cgroups});
$who = uid != 0 ? (uint64)uid : $set;
$depths = @calls[tid].5;
$is_seen = @seen[pid, $object, $errno, $depths];
if (!$is_seen && @spent[$who, $errno] < %{max_records}) {
  @seen[pid, $object, $errno, $depths] = 1;
  @spent[$who, $errno]++;
  %{paths}
  printf("device %d %s", tid, str(*(uint64 *)(@calls[tid].1 + %{rdmacg_device.name})));
  if (@calls[tid].2 != 0) { printf("pin %d %lu %lu %lu", tid, @calls[tid].2, @calls[tid].3, @calls[tid].4); }
  if ($depths != 0) { printf("queues %d %lu %lu %lu", tid, $depths, @calls[tid].6, @calls[tid].7); }
  $memlock = *(uint64 *)($task + %{task_struct.signal}) + %{signal_struct.rlim} + 16 * %{memlock};
  $cred = *(uint64 *)($task + %{task_struct.cred});
  printf("limits %d %lu %lu %lu %d %u", tid, *(uint64 *)$memlock, *(uint64 *)($memlock + 8), %{pinned_pages},
    *(int32 *)(*(uint64 *)($cred + %{cred.user_ns}) + %{user_namespace.level}),
    *(uint32 *)($cred + %{cred.cap_effective}));
  %{more}
  printf("call %d %d %u %d %d %s", tid, pid, uid, $object, $errno,
    str(*(uint64 *)($task + %{task_struct.group_leader}) + %{task_struct.comm}));
} else if ($errno != 0) {
  $pid = $is_seen ? (uint64)pid : (uint64)0;
  $of_first = $is_seen ? $depths : (uint64)0;
  if (@turn) { @repeats1[uid, $pid, $object, $errno, $of_first] = count(); }
  else { @repeats0[uid, $pid, $object, $errno, $of_first] = count(); }
}
"""

_PINNED_PAGES = "*(uint64 *)(*(uint64 *)((uint64)curtask + %{task_struct.mm}) + %{mm_struct.pinned_vm})"

_NOTE = "kprobe:{} {{ $call = @calls[tid]; if ({}) {{ @calls[tid] = ($call.0, $call.1, {}); }} }}"
# mlx5 makes CQs and SRQs of its own in the midst of a user's call, so only the first depths of the call's kind count.
_IS_FIRST_OF = "$call.0 == {} && $call.5 == 0"
_SAME_PINNING = "$call.2, $call.3, $call.4"
# An SRQ's and a CQ's depth each take the place of max_recv_wr.
_ONE_DEPTH = f"{_SAME_PINNING}, (uint64)*(uint32 *)({{}}) << 32, (uint64)0, (uint64)0"
# By the function whose arguments tell more: of which calls, and the rest of their entry.
_NOTES = {
    "ib_umem_get": ("$call.0 - 1 < 8", "(uint64)arg2, (uint64)arg1, %{pinned_pages}, $call.5, $call.6, $call.7"),
    # ib_qp_init_attr.cap
    "ib_create_qp_user": (
        _IS_FIRST_OF.format(5),
        f"{_SAME_PINNING}, *(uint64 *)(arg2 + 48), *(uint64 *)(arg2 + 56), (uint64)*(uint32 *)(arg2 + 64)",
    ),
    "ib_create_srq_user": (_IS_FIRST_OF.format(6), _ONE_DEPTH.format("arg1 + 16")),  # ib_srq_init_attr.attr.max_wr
    **dict.fromkeys(_CQ_MAKERS.values(), (_IS_FIRST_OF.format(4), _ONE_DEPTH.format("arg1"))),  # ib_cq_init_attr.cqe
}


def text_for(symbols: set[str], number_of: Callable[[str, str], int], v1_controllers: set[str]) -> str:
    """It probes only those of its functions that this kernel has."""
    hierarchies = [_IN_V2, *(_IN_V1.replace("NAME", each) for each in _V1_CONTROLLERS if each in v1_controllers)]
    optional = {symbol: _NOTE.format(symbol, *note) for symbol, note in _NOTES.items()}
    optional["rdmacg_uncharge_hierarchy"] = _FAILED_CHARGE
    parts = {
        "handlers": ", ".join(f"kretprobe:{each}" for each in sorted(filter(_HANDLERS.fullmatch, symbols))),
        "report": _REPORT.replace("%{more}", ""),
        "report_with_full_cgroup": _REPORT.replace("%{more}", _FULL_CGROUP),
        "paths": "".join(start + _PATH for start in hierarchies),
        "eagain": str(errno.EAGAIN),
        "max_pools": str(MAX_DEVICES_OF_ONE_CGROUP),
        "pinned_pages": _PINNED_PAGES,
        "memlock": str(resource.RLIMIT_MEMLOCK),
        "max_records": str(MAX_RECORDS),
        "max_depth": str(MAX_CGROUP_DEPTH),
    }

    def fill(text: str) -> str:
        return re.sub(
            r"%\{(\w+)(?:\.(\w+))?\}",
            lambda found: str(number_of(found[1], found[2])) if found[2] else fill(parts[found[1]]),
            text,
        )

    return fill("\n".join([_ALWAYS, *(probe for symbol, probe in optional.items() if symbol in symbols)]))
