"""Tests tracing from end to end: makes a call that must fail, and checks the record that comes of it."""

import asyncio
import contextlib
import errno
import logging
import os
import secrets

from rdmad.broker.broker import Broker
from rdmad.broker.root_link import RootLink
from rdmad.host import process, uverbs_file
from rdmad.protocol.events import Event
from rdmad.protocol.traces import Trace, Tracing

TRIES, RECORD_SECONDS = 5, 2
RETRY_SECONDS = 60

_UNTESTED = "whether records arrive has not been tested, since rdmad can open no device"
_NOTHING = "every failed call, since the record of a test call did not arrive"

log = logging.getLogger(__name__)


def _wrong_parts(trace: Trace, device: str, facts: process.Facts) -> list[str]:
    expected = {
        "call": (trace.call, "ibv_reg_mr"),
        "errno": (trace.errno, errno.EINVAL),
        "device": (trace.device, device),
        "user": (trace.uid, facts.real_uid),
        "command": (trace.command, facts.command),
        "memlock limit": (trace.pinning and trace.pinning.limit_bytes, facts.memlock_bytes),
    }
    if process.in_first_pid_namespace():
        expected["pid"] = trace.pid, os.getpid()
    # In a cgroup namespace, the daemon is shown only the end of its path.
    is_in_place = any((trace.cgroup or "").endswith(path.rstrip("/")) for path in facts.place.paths or [""])
    return [name for name, (found, wanted) in expected.items() if found != wanted] + ["cgroup"] * (not is_in_place)


class Canary:
    """It runs when the probes are set, and when a device comes, as after a driver's reload."""

    def __init__(self, broker: Broker, root: RootLink) -> None:
        self._devices, self._root = broker.devices, root
        self._awaited: dict[int, asyncio.Future[Trace]] = {}  # By the size that its call asks for.
        self._gaps: list[str] = []
        self._tested_loading: str | None = None
        broker.books.events.taps.append(self._on_event)

    @property
    def tracing(self) -> Tracing:
        """rdmad-root's word, less what the test has shown to be untrue."""
        claimed = self._root.tracing
        if not claimed.is_on:
            return claimed
        if claimed.loading != self._tested_loading:
            return Tracing(is_on=False, detail="it is starting")
        if _NOTHING in self._gaps:
            detail = "the probes are set, but the record of a test call did not arrive"
            return Tracing(is_on=False, detail=detail, gaps=self._gaps)
        return claimed.model_copy(update={"gaps": [*self._gaps, *claimed.gaps]})

    def _on_event(self, event: Event) -> None:
        if event.kind == "device_added":
            self._root.tracing_changed.set()

    def takes(self, trace: Trace) -> bool:
        """True if it is the record of a test call."""
        awaited = self._awaited.pop(trace.pinning.size_bytes, None) if trace.pinning else None
        if awaited:
            awaited.set_result(trace)
        return awaited is not None

    async def _test(self) -> list[str]:
        names = [device.name for device in self._devices.by_id.values() if device.kernel_index is not None]
        size_bytes = 1 + secrets.randbits(48)
        self._awaited = {size_bytes: (record := asyncio.get_running_loop().create_future())}
        # The daemon's probes of its devices fail in the same way, and may have used up its records for that second.
        for _ in range(TRIES):
            if not (device := await asyncio.to_thread(uverbs_file.fail_to_register, names, size_bytes)):
                return [_UNTESTED] * bool(names)
            if (await asyncio.wait([record], timeout=RECORD_SECONDS))[0]:
                break
        else:
            return [_NOTHING]
        wrong = _wrong_parts(record.result(), device, await asyncio.to_thread(process.read_facts, os.getpid()))
        return [f"the {part} of a failed call, which was wrong in the record of a test call" for part in wrong]

    async def run(self, scanned: asyncio.Event) -> None:
        await scanned.wait()
        while True:
            self._root.tracing_changed.clear()
            if (claimed := self._root.tracing).is_on:
                before = self._gaps
                self._gaps, self._tested_loading = await self._test(), claimed.loading
                for gap in (gap for gap in self._gaps if gap not in before):
                    log.warning("tracing does not see: %s", gap)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._root.tracing_changed.wait(), RETRY_SECONDS if self._gaps else None)
