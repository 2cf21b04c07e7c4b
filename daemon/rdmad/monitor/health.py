"""Runs the checks all the time, and keeps the one list of what they find."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from rdmad.broker.broker import Broker
from rdmad.monitor import port_file
from rdmad.monitor.checks import every
from rdmad.monitor.checks.every import CHECKS, Outcome
from rdmad.monitor.checks.node import Check, Node, Pace, Roots
from rdmad.monitor.monitor import Monitor
from rdmad.monitor.readings import Readings
from rdmad.policy.findings import adjusted, is_recent
from rdmad.policy.port_history import PortHistory
from rdmad.protocol.devices import Device
from rdmad.protocol.errors import NotFound
from rdmad.protocol.events import Event
from rdmad.protocol.text import printable
from rdmad.protocol.usage import Holder, Status

FRESH_SECONDS = 5  # What is older is read again for somebody who asks.
PATIENCE_SECONDS = 2
# Checks that run at once only fight for the GIL, so they take turns. One that hangs delays the others this long.
TURN_SECONDS = 0.1
# Once may be a firmware that is busy with some job's commands.
TIMES_BEFORE_STUCK = 2
# Changes come in bursts, as when 128 virtual functions are added.
SETTLE_SECONDS = 0.05
IDS_THAT_NEED_THE_DAEMON = ("driver_error", "device_stuck")
# The scan waits a moment for each slow device, so only one that hangs takes this long.
SCAN_SECONDS = 120
_PORT_EVENTS = frozenset({"port_up", "port_down", "device_added", "device_removed", "device_renamed"})

log = logging.getLogger(__name__)


class Health:
    def __init__(
        self,
        broker: Broker,
        monitor: Monitor,
        roots: Roots,
        state_dir: Path | None,
        describe: Callable[[], tuple[Status, list[Device]]],
        holders: Callable[[], list[Holder]],
        scan_started_at: Callable[[], float],
    ) -> None:
        self.readings = Readings()
        self.looked_once = asyncio.Event()
        self._books, self._devices, self._monitor = broker.books, broker.devices, monitor
        self._roots, self._state_dir, self._describe, self._holders = roots, state_dir, describe, holders
        self._scan_started_at = scan_started_at
        self._past = PortHistory()
        self._has_news = asyncio.Event()
        self._threads = ThreadPoolExecutor(len(CHECKS), "rdmad-checks")
        self._turn = threading.Lock()
        self._running: dict[Check, asyncio.Future[Outcome]] = {}
        self._outcomes: dict[Check, Outcome] = {}
        self._read_at: dict[Pace, float] = {}
        self._first_found: dict[tuple[str, str], float] = {}
        self._failures: set[tuple[str, str]] = set()

    def _node(self) -> Node:
        status, devices = self._describe()
        now, past = time.time(), self._past
        past.keep_only(self._devices.is_wanted)
        past.observe(devices, now)
        stuck = [name for name, times in self.readings.times_stuck.items() if times >= TIMES_BEFORE_STUCK]
        return Node(
            now,
            self._books.config.doctor,
            self._roots,
            devices,
            status,
            storage_failure=self._books.storage_failure,
            resting=[booked.device.name for booked in self._books.devices.values() if booked.rests],
            past=past,
            counters=self.readings.counters,
            pauses=self.readings.pauses,
            stuck_devices=stuck + ["host"] * (self._books.clock() > self._scan_started_at() + SCAN_SECONDS),
            hardware=self._monitor.root.hardware if self._monitor.root.is_connected else None,
        )

    def findings(self, *, unadjusted: bool = False) -> Outcome:
        """It reads nothing. What needs reading is as of the last look."""
        node = self._node()
        at_once = (every.run(check, node) for check in CHECKS if check.pace is Pace.AT_ONCE)
        found, left_out = every.joined([*at_once, *self._outcomes.values()])
        before = self._first_found
        self._first_found = {(each.id, each.subject): before.get((each.id, each.subject), node.now) for each in found}
        dated = [each._replace(since=each.since or self._first_found[each.id, each.subject]) for each in found]
        if unadjusted:
            return Outcome(adjusted(dated, (), {}), left_out)
        return Outcome(adjusted(dated, node.expected.ignore, node.expected.severity), left_out)

    async def refresh(self, *paces: Pace, however_fresh: bool = False) -> None:
        """A check that hangs keeps its last findings, and one thread."""
        now = self._books.clock()
        if due := [pace for pace in paces if however_fresh or now > self._read_at.get(pace, 0) + FRESH_SECONDS]:
            self._read_at |= dict.fromkeys(due, now)
            node = self._node()
            if Pace.WHEN_ASKED in due:
                calls = (kept.item for kept in self._monitor.refusals.of_job(None))
                recent = [call for call in calls if is_recent(call.time, node.now)]
                node = replace(node, holders=self._holders(), refusals=recent)
            for check in (check for check in CHECKS if check.pace in due and check not in self._running):
                self._running[check] = asyncio.wrap_future(self._threads.submit(self._run_in_turn, check, node))
                self._running[check].add_done_callback(partial(self._on_outcome, check))
        if awaited := self._running.copy():
            await asyncio.wait(awaited.values(), timeout=PATIENCE_SECONDS)
        for check in (check for check, outcome in awaited.items() if not outcome.done()):
            last = self._outcomes.get(check, Outcome([], []))
            self._outcomes[check] = every.left_out(check, "its files do not answer")._replace(findings=last.findings)

    def _run_in_turn(self, check: Check, node: Node) -> Outcome:
        has_turn = self._turn.acquire(timeout=TURN_SECONDS)
        try:
            return every.run(check, node)
        finally:
            if has_turn:
                self._turn.release()

    def _on_outcome(self, check: Check, done: asyncio.Future[Outcome]) -> None:
        del self._running[check]
        if not done.cancelled():
            self._outcomes[check] = done.result()

    async def clear(self, subject: str | None) -> None:
        name, _, number = (subject or "").partition("/")
        device, worked = self._devices.named(name), self._past.devices.get(name)
        numbers = {"", *map(str, device.ports if device else ()), *map(str, worked.ports if worked else ())}
        if subject is not None and not ((device or worked) and number in numbers):
            raise NotFound(f"there is no device or port {subject!r}, and none has been lost")
        self._past.clear(name or None, int(number) if number else None, time.time())
        for counted in [each for each in self.readings.counters if subject in (None, each, each.partition("/")[0])]:
            del self.readings.counters[counted]
        self._has_news.set()
        await self.refresh(Pace.FROM_TIME_TO_TIME, however_fresh=True)

    def _on_event(self, event: Event) -> None:
        if event.kind == "port_down" and event.device and event.port:
            self._past.note_drop(event.device, event.port, time.time())  # It may be back before anybody looks.
        elif event.kind == "port_up" and event.device and event.port:
            self._past.note_return(event.device, event.port)
        if event.kind in _PORT_EVENTS:
            self._has_news.set()

    async def run(self, scanned: asyncio.Event) -> None:
        await scanned.wait()
        self._past = await asyncio.to_thread(port_file.load, self._state_dir, self._roots.sys)
        self._books.events.taps.append(self._on_event)
        self._has_news.set()
        await self.refresh(Pace.FROM_TIME_TO_TIME)
        self.looked_once.set()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_news())
            while True:
                await self.readings.take(self._node())
                self._has_news.set()
                await asyncio.sleep(self._books.config.doctor.every_seconds)
                await self.refresh(Pace.FROM_TIME_TO_TIME, however_fresh=True)

    async def _follow_news(self) -> None:
        stored = ""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            self._note_failures()
            # Simulated devices are made anew at each start.
            simulated = {device.name for device in self._devices.by_id.values() if device.simulated}
            text = self._past.model_dump_json(exclude={"devices": simulated})
            if self._state_dir and self._roots.sys and text != stored:
                with contextlib.suppress(OSError):  # The books are in the same folder, and their failure is reported.
                    await asyncio.to_thread(port_file.store, self._state_dir, text)
                    stored = text
            await asyncio.sleep(SETTLE_SECONDS)

    def _note_failures(self) -> None:
        failures = {(each.id, each.subject): each for each in self.findings().findings if each.makes_unfit}
        for key in failures.keys() - self._failures:
            log.warning("the node is unfit: %s %s: %s", *key, printable(failures[key].evidence))
        if self._failures and not failures:
            log.info("the node is fit again")
        self._failures = set(failures)
        self._past.failures = [each for each in failures.values() if each.id in IDS_THAT_NEED_THE_DAEMON]
