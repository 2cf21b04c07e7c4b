"""Turns the BPF program's records into traces. native/trace/record.h has the same layout, and says what is in it."""

import errno
import mmap
import resource
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rdmad.host.cgroups import only_root_may_write, vouched_part
from rdmad.host.process import CAP_IPC_LOCK, pinned_size
from rdmad.protocol.traces import MAX_PATH_CHARACTERS, FullCgroup, Pinning, Trace
from rdmad.root import uverbs
from rdmad.runtime.fair_table import FairTable

MAX_ATTRIBUTES, MAX_PAYLOAD_BYTES, MAX_FULL_POOLS = 16, 128, 16
MAX_REMEMBERED = 4096
NO_LIMIT = resource.RLIM_INFINITY % (1 << 64)

KEY = struct.Struct("=IIIIQ")
REPEATS = struct.Struct("=Q8x")
FULL_POOL = struct.Struct("=II4i64s")
LEVEL = struct.Struct("=IIII160s")
RECORD = struct.Struct(
    f"=II{KEY.size}s6Q4I16s{uverbs.HEADER.size}s{MAX_ATTRIBUTES * uverbs.ATTRIBUTE.size}s"
    f"{MAX_ATTRIBUTES * MAX_PAYLOAD_BYTES}s{MAX_FULL_POOLS * FULL_POOL.size}s"
)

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
    key: bytes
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
    while (size_bytes := int.from_bytes(data[start : start + 4], "little")) >= RECORD.size:
        yield data[start : start + size_bytes]
        start += size_bytes


class Records:
    """It remembers each recent record, since its repeats come later, and only as a count."""

    def __init__(self, device_name: Callable[[int], str | None]) -> None:
        """`device_name` takes the kernel's number of a uverbs device file."""
        self._device_name = device_name
        self._recent: FairTable[Key, Trace] = FairTable(MAX_REMEMBERED)

    def trace_of(self, data: bytes, now: float) -> Trace | None:
        record = Record(*RECORD.unpack_from(data))
        key = Key(*KEY.unpack(record.key))
        if key.error and key.error not in errno.errorcode:
            return None  # Such as a call that is to be restarted.
        hierarchies: dict[int, Levels] = defaultdict(dict)
        for hierarchy, depth, owner_uid, mode, name in LEVEL.iter_unpack(data[RECORD.size :]):
            hierarchies[hierarchy][depth] = _text(name), only_root_may_write(owner_uid, mode)
        in_order = [hierarchies[number] for number in sorted(hierarchies)]
        payloads = [record.payloads[at * MAX_PAYLOAD_BYTES :][:MAX_PAYLOAD_BYTES] for at in range(MAX_ATTRIBUTES)]
        command = uverbs.decode(record.header, record.attributes, payloads)
        device = self._device_name(record.device_number)
        # What the call had pinned before it failed has been given back by now.
        pinned_pages = record.pages_before_pinning if record.pinning_bytes else record.pinned_pages
        trace = Trace(
            time=now,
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
        )
        for remembered_as in (key, key._replace(digest=0)):
            self._recent.put(key.uid, remembered_as, trace)
        return trace

    def repeats_of(self, key: Key, count: int, now: float) -> Trace | None:
        if key.error not in errno.errorcode:
            return None
        first = self._recent.get(key) or Trace(time=now, uid=key.uid, call=uverbs.name_of(key.command), errno=key.error)
        return first.model_copy(update={"time": now, "count": count})
