"""Turns the BPF program's records into traces. native/trace/record.h has the same layout, and says what is in it."""

import errno
import functools
import itertools
import mmap
import resource
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rdmad.host.cgroups import only_root_may_write, vouched_part
from rdmad.host.process import CAP_IPC_LOCK, pinned_size, read_facts
from rdmad.protocol.traces import EXIT, MAX_HIERARCHIES, MAX_PATH_CHARACTERS, FullCgroup, Pinning, QpPath, Trace
from rdmad.root import uverbs
from rdmad.runtime.fair_table import FairTable

MAX_ATTRIBUTES, MAX_PAYLOAD_BYTES, MAX_FULL_POOLS = 16, 128, 16
MAX_REMEMBERED = 4096
MAX_PEERS_OF_PROCESS = 128
MAX_RETRIED_PEERS = 1024
NO_LIMIT = resource.RLIM_INFINITY % (1 << 64)

KEY = struct.Struct("=IIIIQ")
REPEATS = struct.Struct("=Q8x")
FULL_POOL = struct.Struct("=II4i64s")
LEVEL = struct.Struct("=IIII160s")
RECORD = struct.Struct(
    f"=IIQ{KEY.size}s7Q4I16s{uverbs.HEADER.size}s{MAX_ATTRIBUTES * uverbs.ATTRIBUTE.size}s"
    f"{MAX_ATTRIBUTES * MAX_PAYLOAD_BYTES}s{MAX_FULL_POOLS * FULL_POOL.size}s"
)
NOTE = struct.Struct(f"=IIQ4I{MAX_PAYLOAD_BYTES}s")
CM_COMMAND, EXIT_COMMAND = 0xFFFF0000, 0xFFFF0001

Levels = dict[int, tuple[str, bool]]  # By depth: a cgroup's name, and whether only root may write to it.


class Key(NamedTuple):
    uid: int
    error: int
    command: int
    pid: int
    digest: int


class Record(NamedTuple):
    size_bytes: int
    device_number: int
    time_ns: int
    key: bytes
    network_namespace: int
    soft_memlock_bytes: int
    hard_memlock_bytes: int
    pinned_pages: int
    pinning_address: int
    pinning_bytes: int
    pages_before_pinning: int
    user_namespace_depth: int
    capabilities: int
    full_pool_count: int
    level_count: int
    command_name: bytes
    header: bytes
    attributes: bytes
    payloads: bytes
    full_pools: bytes


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


def _paths(levels: Levels) -> list[str]:
    """From the top down, as far as the levels go without a gap."""
    paths = ["/"]
    while level := levels.get(len(paths)):
        paths.append(f"{paths[-1].rstrip('/')}/{level[0]}")
    return [path for path in paths if len(path) <= MAX_PATH_CHARACTERS]


def _vouched(levels: Levels) -> str:
    paths = _paths(levels)
    others = {path for depth, path in enumerate(paths) if depth and not levels[depth][1]}
    return vouched_part(paths[-1], lambda path: path not in others)


def _pinning(record: Record, region: uverbs.Range | None) -> Pinning | None:
    """A region's size is in its command. Only a probe on the pinning sees a queue's."""
    address, size_bytes = region or (record.pinning_address, record.pinning_bytes)
    if not size_bytes:
        return None
    is_exempt = record.user_namespace_depth == 0 and record.capabilities & CAP_IPC_LOCK
    return Pinning(
        size_bytes=size_bytes,
        needed_bytes=pinned_size(address, size_bytes),
        limit_bytes=None if is_exempt or record.soft_memlock_bytes == NO_LIMIT else record.soft_memlock_bytes,
        hard_limit_bytes=None if record.hard_memlock_bytes == NO_LIMIT else record.hard_memlock_bytes,
    )


def _full_cgroup(record: Record, hierarchies: dict[int, Levels], device: str | None, call: str) -> FullCgroup | None:
    index, name = (0, "hca_handle") if call == "ibv_open_device" else (1, "hca_object")
    for hierarchy, depth, *counts, on in FULL_POOL.iter_unpack(
        record.full_pools[: record.full_pool_count * FULL_POOL.size]
    ):
        limit, used = counts[index], counts[2 + index]
        if _text(on) == device and used >= limit >= 0:
            path = _paths(hierarchies.get(hierarchy, {}))[: depth + 1][-1]
            return FullCgroup(cgroup=path, resource=name, limit=limit, used=used)
    return None


def split(data: bytes) -> Iterator[bytes]:
    start = 0
    while (size_bytes := int.from_bytes(data[start : start + 4], "little")) >= NOTE.size:
        yield data[start : start + size_bytes]
        start += size_bytes


class _Process(NamedTuple):
    caller: Trace  # Who it is, and no more.
    peers: set[str | None]  # Those that it is given a trace for. The rest are summed.


def _read_caller(pid: int, uid: int) -> Trace | None:
    """For one that opened its device before the probes were set."""
    facts = read_facts(pid)
    vouched = [each[:MAX_PATH_CHARACTERS] for each in facts.place.vouched[:MAX_HIERARCHIES]]
    caller = Trace(time=0, pid=pid, uid=uid, command=facts.command or None, vouched_cgroups=vouched, call=EXIT)
    return caller if facts.started else None


class Records:
    """It remembers each recent record, since its repeats come later as a count; and each process, for its notes."""

    def __init__(self, device_name: Callable[[int], str | None]) -> None:
        """`device_name` takes the kernel's number of a uverbs device file."""
        self._device_name = device_name
        self._recent: FairTable[Key, Trace] = FairTable(MAX_REMEMBERED)
        self._processes: FairTable[int, _Process] = FairTable(MAX_REMEMBERED)

    def traces_of(self, data: bytes, booted_at: float) -> list[Trace]:
        """`booted_at` is when the monotonic clock was 0. Like notes in a row become one trace, at their last time."""
        traces: list[Trace | None] = []
        for are_notes, group in itertools.groupby(split(data), lambda each: len(each) == NOTE.size):
            run = list(group)
            traces += self._of_notes(run, booted_at) if are_notes else (self.trace_of(each, booted_at) for each in run)
        return list(filter(None, traces))

    def _of_notes(self, notes: Iterable[bytes], booted_at: float) -> Iterator[Trace]:
        summed: dict[tuple[int, int, uverbs.Command, int | None], tuple[Trace, int, int]] = {}
        for _, device_number, time_ns, uid, pid, number, wait_status, payload in map(NOTE.unpack, notes):
            if not (process := self._processes.get(pid) or self._remember(_read_caller(pid, uid))):
                continue
            if number == EXIT_COMMAND:
                summed[pid, 0, uverbs.Command(EXIT), wait_status] = self._processes.pop(pid).caller, time_ns, 1
                continue
            command = uverbs.modify_qp(payload) if number == uverbs.MODIFY_QP else uverbs.devx_modify(payload)
            if (path := command.path) and len(process.peers) < MAX_PEERS_OF_PROCESS:
                process.peers.add(path.peer)
            if path and path.peer not in process.peers:
                command = command._replace(path=path.model_copy(update={"peer_gid": None, "peer_lid": 0}))
            if path or command.retries or command.stops_qp:
                key = pid, device_number, command, None
                summed[key] = process.caller, time_ns, summed[key][2] + 1 if key in summed else 1
        device_name = functools.cache(self._device_name)
        for (_, device_number, command, wait_status), (caller, time_ns, count) in summed.items():
            facts = {key: getattr(command, key) for key in ("call", "path", "retries", "stops_qp")}
            when = {"time": booted_at + time_ns / 1e9, "count": count, "wait_status": wait_status}
            yield caller.model_copy(update=facts | when | {"device": device_name(device_number)})

    def _remember(self, trace: Trace | None) -> _Process | None:
        if not (trace and trace.pid):
            return None
        known = self._processes.get(trace.pid)
        process = _Process(trace.caller_only(), known.peers if known else set())
        # Its success with this peer must be told, since that undoes the failure.
        if trace.path and len(process.peers) < MAX_RETRIED_PEERS:
            process.peers.add(trace.path.peer)
        self._processes.put(trace.uid, trace.pid, process)
        return process

    def trace_of(self, data: bytes, booted_at: float) -> Trace | None:
        record = Record(*RECORD.unpack_from(data))
        key = Key(*KEY.unpack(record.key))
        if key.error and key.error not in errno.errorcode:
            return None  # Such as a call that is to be restarted.
        hierarchies: dict[int, Levels] = defaultdict(dict)
        for hierarchy, depth, owner_uid, mode, name in LEVEL.iter_unpack(data[RECORD.size :]):
            hierarchies[hierarchy][depth] = _text(name), only_root_may_write(owner_uid, mode)
        in_order = [hierarchies[number] for number in sorted(hierarchies)]
        payloads = [record.payloads[at * MAX_PAYLOAD_BYTES :][:MAX_PAYLOAD_BYTES] for at in range(MAX_ATTRIBUTES)]
        if key.command == CM_COMMAND:
            command = uverbs.cm_failure(*payloads[:2])
        else:
            command = uverbs.decode(record.header, record.attributes, payloads)
        device = self._device_name(record.device_number)
        # What the call had pinned before it failed has been given back by now.
        pinned_pages = record.pages_before_pinning if record.pinning_bytes else record.pinned_pages
        trace = Trace(
            time=booted_at + record.time_ns / 1e9,
            pid=key.pid,
            uid=key.uid,
            command=_text(record.command_name) or None,
            cgroup=_paths(in_order[0])[-1] if in_order else "/",
            vouched_cgroups=list(dict.fromkeys(map(_vouched, in_order))),
            device=device,
            call=command.call,
            errno=key.error or None,
            pinned_bytes=pinned_pages * mmap.PAGESIZE % (1 << 64),
            queues=command.queues,
            pinning=_pinning(record, command.region),
            full_cgroup=_full_cgroup(record, hierarchies, device, command.call),
            firmware=command.firmware,
            network_namespace=record.network_namespace,
            path=command.path or (QpPath() if command.sets_up_qp else None),
            status=command.status,
        )
        self._remember(trace)
        for remembered_as in (key, key._replace(digest=0)):
            self._recent.put(key.uid, remembered_as, trace)
        return trace

    def repeats_of(self, key: Key, count: int, now: float) -> Trace | None:
        if key.error not in errno.errorcode:
            return None
        first = self._recent.get(key) or Trace(time=now, uid=key.uid, call=uverbs.name_of(key.command), errno=key.error)
        # They may be counted after a try that succeeded, and must not seem to follow it.
        return first.model_copy(update={"time": first.time if first.path else now, "count": count})
