"""Loads the BPF program, reads its records, and loads it again when a module that it probes is replaced."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from rdmad.host import process, sysfs
from rdmad.protocol.traces import Trace, Tracing
from rdmad.root import records
from rdmad.root.libbpf import LIBRARY, BpfObject

OBJECT = Path(__file__).parent.with_name("trace.bpf.o")
KERNEL_BTF = Path("/sys/kernel/btf/vmlinux")
MAIN_FUNCTION = "ib_uverbs_ioctl"
# NVIDIA's drivers pin through the second. From Linux 7.2 on there is only the third, with or without underscores.
_PINNING = "ib_umem_get"
PINNING_FUNCTIONS = rf"(?:__)?{_PINNING}(?:_peer|_va)?"
CM_FUNCTION = "ucma_write"
PROBED_MODULES = ("ib_core", "ib_uverbs", "rdma_ucm")

LOOK_AGAIN_SECONDS = 30  # For what is missing.
LOOK_AT_MODULES_SECONDS = 5
COUNT_EVERY_SECONDS = 1

_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = (1 << bit for bit in (21, 38, 39))
_MODULES = Path("/sys/module")
_NO_PINNING_PROBE = "how much memory a queue needed, so a memlock limit that refuses a QP or a CQ may not be named"


class CannotTrace(Exception):
    """The message says why, and what to do."""


def _loaded_modules() -> dict[str, int]:
    """With the inode of each one's folder, which is another after a reload."""
    inodes = {}
    for name in PROBED_MODULES:
        with contextlib.suppress(FileNotFoundError):
            inodes[name] = (_MODULES / name).stat().st_ino
    return inodes


def _device_name(number: int) -> str | None:
    major, minor = divmod(number, 1 << 20)
    return sysfs.read(f"/sys/dev/char/{major}:{minor}/ibdev")


def _require_the_means() -> None:
    if not OBJECT.exists():
        why = sysfs.read(OBJECT.with_suffix(".missing")) or "it is missing"
        fix = "Install it again with clang and libbpf's headers"
        raise CannotTrace(f"rdmad was installed without its BPF program, as {why[:400]}. {fix}")
    held = process.own_capabilities()
    if not (held & _CAP_SYS_ADMIN or (held & _CAP_BPF and held & _CAP_PERFMON)):
        raise CannotTrace("rdmad-root lacks the capabilities for tracing: CAP_SYS_ADMIN, or CAP_BPF and CAP_PERFMON")
    if not Path("/sys/class/infiniband_verbs").exists():
        raise CannotTrace("the module ib_uverbs is not loaded")
    if not KERNEL_BTF.exists():
        raise CannotTrace("the kernel was built without BTF (CONFIG_DEBUG_INFO_BTF)")


class Probes:
    """The program in the kernel. All of this blocks."""

    def __init__(self) -> None:
        _require_the_means()
        try:
            self._bpf = BpfObject()
        except OSError:
            raise CannotTrace(f"libbpf is not installed ({LIBRARY})") from None
        try:
            self._bpf.load(OBJECT)
            self.descriptor = self._bpf.open_ring("records")
            if not self._bpf.can_see_system_calls():
                self._bpf.attach("on_command", MAIN_FUNCTION)
            self._bpf.attach("on_return", MAIN_FUNCTION, at_return=True)
            self._bpf.attach_to_tracepoint("on_exit", "sched_process_exit")
        except OSError as error:
            self._bpf.close()
            raise CannotTrace(
                f"the kernel refused the BPF program: {error.strerror}. See journalctl -u rdmad-root"
            ) from None
        self.gaps = [_NO_PINNING_PROBE] * (not self._probe_pinning()) + ["rdma_cm's failures"] * (not self._probe_cm())
        self._records = records.Records(_device_name)
        self._counts: dict[bytes, int] = {}
        self._lost = 0

    def _probe_pinning(self) -> bool:
        attached = False
        # By lines, since the allocator would keep the room that the whole list takes.
        with contextlib.suppress(OSError), Path("/proc/kallsyms").open() as symbols:
            lines = "".join(line for line in symbols if _PINNING in line)
            for name in set(re.findall(rf" [tT] ({PINNING_FUNCTIONS})\s", lines)):
                with contextlib.suppress(OSError):
                    self._bpf.attach("on_pinning", name)
                    attached = True
        return attached

    def _probe_cm(self) -> bool:
        try:
            self._bpf.attach("on_cm_command", CM_FUNCTION)
            self._bpf.attach("on_cm_return", CM_FUNCTION, at_return=True)
        except OSError:
            return not Path("/sys/class/misc/rdma_cm").exists()
        return True

    @property
    def is_counting(self) -> bool:
        return bool(self._counts)

    def take_records(self) -> list[Trace]:
        return self._records.traces_of(self._bpf.take_records(), time.time() - time.monotonic())

    def take_counts(self) -> tuple[list[Trace], int]:
        """The calls that got no record of their own, and how many were not even counted."""
        found = self._bpf.items("repeats", records.KEY.size, records.REPEATS.size)
        before, self._counts = self._counts, {key: records.REPEATS.unpack(value)[0] for key, value in found}
        traces: list[Trace | None] = [*self.take_records()]  # Each must be known ahead of its repeats.
        for key, count in list(self._counts.items()):
            if more := count - before.get(key, 0):
                traces.append(self._records.repeats_of(records.Key(*records.KEY.unpack(key)), more, time.time()))
            elif key in before:
                self._bpf.delete("repeats", key)
                del self._counts[key]
        lost_before, self._lost = self._lost, int.from_bytes(next(self._bpf.items("lost", 4, 8))[1], "little")
        return list(filter(None, traces)), self._lost - lost_before

    def close(self) -> None:
        self._bpf.close()


class Tracer:
    def __init__(self, on_state: Callable[[Tracing], None], on_traces: Callable[[list[Trace], int], None]) -> None:
        """`on_traces` also gets the number of calls that were lost."""
        self._on_state, self._on_traces = on_state, on_traces

    async def run(self) -> None:
        """A probe dies with its module, and does not come back with it."""
        while True:
            modules = await asyncio.to_thread(_loaded_modules)
            try:
                probes = await asyncio.to_thread(Probes)
            except CannotTrace as why:
                self._on_state(Tracing(is_on=False, detail=str(why)))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._until_changed(modules), LOOK_AGAIN_SECONDS)
                continue
            detail = "a BPF program records the verbs calls that fail, and each QP's peer"
            self._on_state(Tracing(is_on=True, detail=detail, gaps=probes.gaps, loading=os.urandom(4).hex()))
            await self._read(probes, asyncio.create_task(self._until_changed(modules)))
            await asyncio.to_thread(probes.close)

    @staticmethod
    async def _until_changed(modules: dict[str, int]) -> None:
        while await asyncio.to_thread(_loaded_modules) == modules:
            await asyncio.sleep(LOOK_AT_MODULES_SECONDS)

    async def _read(self, probes: Probes, replaced: asyncio.Task[None]) -> None:
        """While no call fails, nothing wakes it."""
        loop, count_at = asyncio.get_running_loop(), None
        try:
            while not replaced.done():
                readable = loop.create_future()
                loop.add_reader(probes.descriptor, lambda done=readable: done.done() or done.set_result(None))  # type: ignore[misc]
                timeout = None if count_at is None else max(0, count_at - loop.time())
                await asyncio.wait([readable, replaced], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                loop.remove_reader(probes.descriptor)
                if count_at is not None and loop.time() >= count_at:
                    traces, lost = await asyncio.to_thread(probes.take_counts)
                    count_at = loop.time() + COUNT_EVERY_SECONDS if probes.is_counting or traces else None
                else:
                    traces, lost = await asyncio.to_thread(probes.take_records), 0
                    count_at = count_at or loop.time() + COUNT_EVERY_SECONDS
                if traces or lost:
                    self._on_traces(traces, lost)
        finally:
            loop.remove_reader(probes.descriptor)
            replaced.cancel()
