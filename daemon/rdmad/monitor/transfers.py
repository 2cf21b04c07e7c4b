"""Infers failed transfers from ports that drop, counters that rise, and QPs in the error state."""

import asyncio
import contextlib
import time
from collections import Counter
from functools import partial
from ipaddress import ip_address

from rdmad.broker.broker import Broker
from rdmad.devices.real import RealDevice
from rdmad.devices.sampler import Sampler
from rdmad.diagnosis import counted_failures
from rdmad.diagnosis.causes.cause import Failure, Inference, Way
from rdmad.diagnosis.causes.connections import COMPLETION
from rdmad.diagnosis.classifier import classify
from rdmad.diagnosis.story import PORT_LAG_SECONDS
from rdmad.host.counters import read_hw_counters
from rdmad.monitor.incidents import Incidents
from rdmad.monitor.peers import Peers
from rdmad.monitor.port_users import PortName, PortUsers, User
from rdmad.monitor.ways import LOOK_SECONDS, Ways
from rdmad.protocol.devices import as_gid
from rdmad.protocol.events import Event
from rdmad.protocol.traces import QpPath, Trace
from rdmad.runtime.fair_table import FairTable
from rdmad.verbs.interface import Status

READ_EVERY_SECONDS = 5
READ_IDLE_PORTS_EVERY_SECONDS = 30
MIN_SECONDS_BETWEEN_STARTS = 1
# A driver gives the same values for 10 ms, and a job's ranks end together.
SETTLE_SECONDS = 0.05
# What fails this soon after a port was down has failed of that, as retries take half a minute to run out.
AFTER_A_DROP_SECONDS = 40
MAX_DROPS_KEPT = 1024


class Transfers:
    def __init__(self, broker: Broker, users: PortUsers, peers: Peers, incidents: Incidents) -> None:
        self.has_news = asyncio.Event()  # A job has begun or ended.
        self._devices, self._users, self._peers, self._incidents = broker.devices, users, peers, incidents
        self._ways = Ways(broker.devices)
        self._sampler = Sampler(partial(read_hw_counters, counted_failures.NAMES))
        self._reading = asyncio.Lock()
        self._readings: dict[tuple[str, int], tuple[float, dict[str, int]]] = {}  # By the device's id and the port.
        self._read_at = self._read_all_at = float("-inf")
        self._dropped_at: FairTable[PortName, float] = FairTable(MAX_DROPS_KEPT)
        broker.books.events.taps.append(self._on_event)

    def note_start(self) -> None:
        """It is not known yet which ports the job will use."""
        if time.monotonic() > self._read_all_at + MIN_SECONDS_BETWEEN_STARTS:
            self._read_all_at = float("-inf")
        self.has_news.set()

    async def way_of(self, trace: Trace, seconds: float = LOOK_SECONDS) -> Way:
        way, user = await self._ways.way_of(trace, seconds), self._users.find(trace.pid)
        if not (trace.has_failed and trace.path and user):
            return way
        port = trace.device or "", trace.path.port or 0
        times = [each.first_time for each in self._peers.on_port(user.job or "", port)]
        dropped_at = self._dropped_at.get(port) or 0
        was_hit = max(trace.time - AFTER_A_DROP_SECONDS, user.caller.time) < dropped_at and port in user.ports
        return way._replace(
            is_down=way.is_down or (was_hit and not trace.errno),
            connected_seconds=trace.time - min(times) if times else None,
        )

    def _trace(self, user: User, port: PortName, status: Status, count: int) -> Trace:
        """With as much of the path as all of its job's QPs on that port have in common."""
        rows = self._peers.on_port(user.job or "", port)
        gid_index, peer, mtu = (
            values.pop() if len(values := {getattr(each, name) for each in rows}) == 1 else None
            for name in ("gid_index", "peer", "mtu")
        )
        lid = int(peer.removeprefix("LID ")) if peer and peer.startswith("LID ") else 0
        gid = as_gid(ip_address(peer)) if peer and not lid else None
        path = QpPath(port=port[1], gid_index=gid_index, peer_gid=gid, peer_lid=lid, mtu=mtu)
        facts = {"time": time.time(), "call": COMPLETION, "device": port[0], "path": path, "status": status}
        return user.caller.model_copy(update=facts | {"count": count})

    def _file(self, user: User, trace: Trace, way: Way, inference: Inference) -> None:
        device = self._devices.named(trace.device or "")
        if found := classify(Failure(trace, way=way, inference=inference)):
            is_simulated = bool(device and device.simulated)
            self._incidents.add(trace, user.job, found, simulated=is_simulated, is_handled=user.falls_back)

    def _users_of(self, port: PortName, since: float) -> list[User]:
        """One of each job, and the one that has fared worst."""
        users = [each for each in self._users if port in each.ports and (each.ports[port] or since) >= since]
        users.sort(key=lambda each: (not each.falls_back, bool(each.wait_status)))
        return list({(each.job or each.caller.pid, each.caller.uid): each for each in users}.values())

    def _on_event(self, event: Event) -> None:
        if event.kind not in ("port_down", "device_removed") or not (name := event.device):
            return
        now, device = time.time(), self._devices.named(name)
        words = f"{name}/{event.port} went down." if event.port else f"{name} was removed."
        self._incidents.add_of_node(now, name, event.port, words, simulated=bool(device and device.simulated))
        in_use = {port for user in self._users for port in user.ports if port[0] == name}
        for port in [(name, event.port)] if event.port else in_use:
            self._dropped_at.put(None, port, now)
            # The process may have died of it already.
            for user in self._users_of(port, now - PORT_LAG_SECONDS):
                if user.ports[port] is None or user.wait_status:
                    trace = self._trace(user, port, Status.WR_FLUSH_ERR, 1).model_copy(
                        update={"path": QpPath(port=port[1])}
                    )
                    self._file(user, trace, Way(is_down=True), Inference(words))

    def note_failed_qps(self, user: User, port: PortName, count: int) -> None:
        if not self._incidents.confirm_drop(user.job, user.caller.uid, port):
            words = f"{count} of its QPs on {port[0]}/{port[1]} are in the error state."
            self._file(user, self._trace(user, port, Status.WR_FLUSH_ERR, count), Way(), Inference(words))

    async def read_counters(self) -> None:
        async with self._reading:
            if (now := time.monotonic()) < self._read_at + SETTLE_SECONDS:
                return
            in_use = {port[0] for user in self._users for port in user.ports}
            if is_for_all := now > self._read_all_at + READ_IDLE_PORTS_EVERY_SECONDS:
                self._read_all_at = now
            known = {device_id for device_id, _ in self._readings}
            devices = {
                each.folder: each
                for each in self._devices.by_id.values()
                if isinstance(each, RealDevice) and (is_for_all or each.name in in_use or each.id not in known)
            }
            self._readings = {key: each for key, each in self._readings.items() if key[0] in self._devices.by_id}
            for folder, ports in (await self._sampler.sample(list(devices))).items():
                for number, values in ports.items():
                    await self._compare(devices[folder], number, values)
            self._read_at = time.monotonic()

    async def _compare(self, device: RealDevice, number: int, values: dict[str, int]) -> None:
        now, port = time.time(), (device.name, number)
        since, before = self._readings.get((device.id, number), (now, values))
        self._readings[device.id, number] = now, values
        rises = +Counter({name: value - before.get(name, value) for name, value in values.items()})
        for failure in counted_failures.failures_in(rises, now - since):
            users = self._users_of(port, since)
            is_alone = len(users) == 1 and port not in self._users.used_by_kernel
            shared = "" if is_alone else ", which others used too,"
            inference = Inference(f"On {device.name}/{number}{shared} {failure.words}.", is_alone and failure.is_fatal)
            for user in users:
                trace = self._trace(user, port, failure.status, failure.qps)
                if not (way := await self.way_of(trace)).is_down:
                    self._file(user, trace, way, inference)

    async def run(self, scanned: asyncio.Event) -> None:
        await scanned.wait()
        while True:
            self.has_news.clear()
            await self.read_counters()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.has_news.wait(), READ_EVERY_SECONDS)
            await asyncio.sleep(SETTLE_SECONDS)
