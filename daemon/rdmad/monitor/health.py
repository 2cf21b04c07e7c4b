"""Runs the checks all the time, and keeps the one list of what they find."""

import asyncio
import logging
import time
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from rdmad.broker.broker import Broker
from rdmad.broker.device_view import device_view
from rdmad.broker.root_link import RootLink
from rdmad.config.settings import Doctor
from rdmad.devices.real import RealDevice
from rdmad.devices.scanner import Scanner
from rdmad.diagnosis import runner
from rdmad.diagnosis.findings import adjusted, is_recent
from rdmad.diagnosis.port_history import PortHistory
from rdmad.diagnosis.runner import Outcome
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.monitor import holder_views
from rdmad.monitor.host_readers import OF_JOBS, OF_THE_NODE, Roots, cgroup_limits
from rdmad.monitor.host_reading import HostReading
from rdmad.monitor.monitor import Monitor
from rdmad.monitor.port_record import PortRecord
from rdmad.monitor.readings import Readings
from rdmad.monitor.status import DaemonStatus
from rdmad.policy.rights import ALL_RIGHTS, Rights, Standing
from rdmad.protocol.errors import NotFound
from rdmad.protocol.events import Event
from rdmad.protocol.identity import is_within
from rdmad.protocol.text import printable

FRESH_SECONDS = 5  # What is older is read again for somebody who asks.
READ_SECONDS = 2
# Once may be a firmware that is busy with some job's commands.
TIMES_BEFORE_STUCK = 2
# Changes come in bursts, as when 128 virtual functions are added.
SETTLE_SECONDS = 0.05
IDS_THAT_NEED_THE_DAEMON = ("driver_error", "device_stuck")
# The scan waits a moment for each slow device, so only one that hangs takes this long.
SCAN_SECONDS = 120
_IDS_OF_A_PORT = ("port_down", "port_slow", "port_lost", "port_awaited")
_PORT_EVENTS = frozenset({"port_up", "port_down", "device_added", "device_removed", "device_renamed"})

log = logging.getLogger(__name__)


class Health:
    """Watches the ports, the counters and the host's files, so that a snapshot for the checks is at hand at once."""

    def __init__(
        self,
        broker: Broker,
        monitor: Monitor,
        root: RootLink,
        status: DaemonStatus,
        scanner: Scanner | None,
        roots: Roots,
        state_dir: Path | None,
    ) -> None:
        self.readings = Readings(roots)
        self.looked_once = asyncio.Event()
        self._broker, self._books, self._devices = broker, broker.books, broker.devices
        self._monitor, self._root, self._status, self._scanner = monitor, root, status, scanner
        self._host = HostReading(roots)
        self._record = PortRecord(monitor.history, state_dir, roots.sys)
        self._past = PortHistory()
        self._has_news = asyncio.Event()
        self._asked_at = float("-inf")
        self._examining: WeakValueDictionary[int | None, asyncio.Lock] = WeakValueDictionary()  # By user.
        self._first_found: dict[bool, dict[tuple[str, str], float]] = {False: {}, True: {}}  # By `with_jobs`.
        self._failures: set[tuple[str, str]] = set()

    def snapshot(self, rights: Rights = ALL_RIGHTS, *, with_jobs: bool = False) -> Snapshot:
        """It reads nothing, and has only what these rights may see."""
        books, host, now = self._books, self._host.host, time.time()
        self._mark_switch_managers()
        devices = [device_view(self._broker, booked) for booked in books.devices.values()]
        self._past.keep_only(self._devices.is_wanted)
        self._past.observe(devices, now)
        stuck = [name for name, times in self.readings.times_stuck.items() if times >= TIMES_BEFORE_STUCK]
        scan_hangs = bool(self._scanner and books.clock() > self._scanner.scan_started_at + SCAN_SECONDS)
        node = Snapshot(
            now,
            books.config.doctor,
            devices,
            host._replace(launcher_memlock_bytes={}, cgroup_limits=()),
            dict(self._host.unread),
            self._status.view(rights),
            [self._status.quota_use(quota) for quota in books.quotas],
            storage_failure=books.storage_failure,
            resting=[booked.device.name for booked in books.devices.values() if booked.rests],
            past=self._past,
            counters=self.readings.counters,
            pauses=self.readings.pauses,
            stuck_devices=stuck + ["host"] * scan_hangs,
            hardware=self._root.hardware if self._root.is_connected else None,
        )
        if with_jobs and rights.standing > Standing.STRANGER:
            census, incidents = self._monitor.census, (kept.item for kept in self._monitor.incidents.of_job(None))
            entries = [*census.entries(), *census.departed.values()]
            node.holders = [holder_views.holder(each) for each in entries if rights.may_see(each.uid)]
            node.incidents = [each for each in incidents if is_recent(each.time, now) and rights.may_see(each.uid)]
            own = {each.cgroup or "" for each in node.holders} | {each.cgroup or "" for each in node.incidents}
            over_own = [
                limit
                for limit in host.cgroup_limits
                if rights.sees_all or any(is_within(each, limit.cgroup) for each in own)
            ]
            node.host = host._replace(cgroup_limits=over_own)
        return node

    def _mark_switch_managers(self) -> None:
        addresses = self._root.hardware.switch_managers if self._root.hardware else ()
        for device in self._devices.by_id.values() if addresses else ():
            if isinstance(device, RealDevice) and device.pci_address in addresses:
                device.not_a_rail = "switch_management"

    def _dated(self, outcome: Outcome, now: float, rights: Rights, *, with_jobs: bool) -> Outcome:
        """Only a look at everything of a kind shows which findings of that kind have ended."""
        known = self._first_found[False] | self._first_found[True]
        dated = [
            each._replace(since=each.since or known.get((each.id, each.subject), now)) for each in outcome.findings
        ]
        if rights.sees_all:
            found = {
                (each.id, each.subject): each.since or now for each in dated if not with_jobs or each.scope == "job"
            }
            self._first_found[with_jobs] = found
        return outcome._replace(findings=dated)

    def findings(self, rights: Rights = ALL_RIGHTS) -> Outcome:
        """Those that need no look at the jobs, before the config's `ignore` and `severity`."""
        node = self.snapshot(rights)
        return self._dated(runner.run(node), node.now, rights, with_jobs=False)

    async def examine(self, rights: Rights, expected: Doctor | None = None, *, with_jobs: bool) -> Outcome:
        """With the jobs, or by a caller's own expectations. Either can take long, so the checks run on a thread."""
        if with_jobs and self._books.clock() > self._asked_at + FRESH_SECONDS:
            self._asked_at = self._books.clock()
            await self._host.refresh((*OF_THE_NODE, *OF_JOBS), self.snapshot(with_jobs=True), READ_SECONDS)
        elif with_jobs:
            # A cgroup fills within a moment, and whoever raises its limit asks again at once.
            await self._host.refresh([cgroup_limits], self.snapshot(), READ_SECONDS)
        node = self.snapshot(rights, with_jobs=with_jobs)
        node = replace(
            node, expected=expected or node.expected, past=node.past.model_copy(deep=True), counters=dict(node.counters)
        )
        async with self._examining.setdefault(rights.uid, asyncio.Lock()):
            outcome = await asyncio.to_thread(runner.run, node)
        # What a caller's own expectations give must not be remembered as the node's.
        return self._dated(outcome, node.now, rights if with_jobs else Rights(Standing.STRANGER), with_jobs=with_jobs)

    async def _read_host(self) -> None:
        await self._host.refresh(OF_THE_NODE, self.snapshot(), READ_SECONDS)

    async def clear(self, subject: str | None) -> None:
        name, _, number = (subject or "").partition("/")
        device, worked = self._devices.named(name), self._past.devices.get(name)
        numbers = {"", *map(str, device.ports if device else ()), *map(str, worked.ports if worked else ())}
        if subject is not None and not ((device or worked) and number in numbers):
            raise NotFound(f"there is no device or port {subject!r}, and none has been lost")
        unlike = {each.subject for each in self.findings().findings if each.id in _IDS_OF_A_PORT}
        self._past.clear(name or None, int(number) if number else None, time.time())
        ports = [f"{each.name}/{port}" for each in self._devices.by_id.values() for port in each.ports]
        # Only what is at fault now, or `all` would excuse every port for good.
        self._past.excuse(each for each in ports if each in unlike and subject in (None, each, each.partition("/")[0]))
        for counted in [each for each in self.readings.counters if subject in (None, each, each.partition("/")[0])]:
            del self.readings.counters[counted]
        self._has_news.set()
        await self._read_host()

    def _on_event(self, event: Event) -> None:
        if event.kind == "port_down" and event.device and event.port:
            self._past.note_drop(event.device, event.port, time.time())  # It may be back before anybody looks.
        elif event.kind == "port_up" and event.device and event.port:
            self._past.note_return(event.device, event.port)
        if event.kind in _PORT_EVENTS:
            self._has_news.set()

    async def run(self, scanned: asyncio.Event) -> None:
        await scanned.wait()
        await self._monitor.loaded.wait()
        self._past = await self._record.load()
        self._books.events.taps.append(self._on_event)
        self._has_news.set()
        await self._read_host()
        self.looked_once.set()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_news())
            while True:
                await self.readings.take(self.snapshot())
                self._has_news.set()
                await asyncio.sleep(self._books.config.doctor.every_seconds)
                await self._read_host()

    async def _follow_news(self) -> None:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            self._note_failures()
            # Simulated devices are made anew at each start.
            await self._record.store(self._past, {each.name for each in self._devices.by_id.values() if each.simulated})
            await asyncio.sleep(SETTLE_SECONDS)

    def _note_failures(self) -> None:
        found = adjusted(self.findings().findings, self._books.config.doctor)
        failures = {(each.id, each.subject): each for each in found if each.makes_unfit}
        for key in failures.keys() - self._failures:
            log.warning("the node is unfit: %s %s: %s", *key, printable(failures[key].evidence))
        if self._failures and not failures:
            log.info("the node is fit again")
        self._failures = set(failures)
        self._past.failures = [each for each in failures.values() if each.id in IDS_THAT_NEED_THE_DAEMON]
