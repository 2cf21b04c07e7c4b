"""One event loop's dealings with the daemon: its calls, its events, and the devices that it has open."""

import asyncio
import contextlib
import os
import random
from typing import Any, Protocol

from rdmad.client import adapter
from rdmad.client.adapter import Holdings, Slab
from rdmad.client.buffers import map_slab
from rdmad.client.daemon_line import ANSWER_SECONDS, DaemonLine, NoAnswer, NoDaemon
from rdmad.client.daemon_lines import DaemonLines
from rdmad.client.station import Station
from rdmad.client.waiting import Signal, spawn
from rdmad.policy.backoff import full_jitter_seconds
from rdmad.protocol.devices import Device
from rdmad.protocol.errors import NotFound, Problem
from rdmad.protocol.events import Event
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.usage import MAX_IDS_IN_ONE_CALL

# Devices and spare slabs are kept this long after the last connection, in case another follows.
IDLE_SECONDS = 10
LAST_RELEASES_SECONDS = 2
FIRST_RECONNECT_SECONDS = 0.05
LONGEST_RECONNECT_SECONDS = 2

_REMOVED = Refusal(Reason.NO_DEVICE, "the device was removed")


class Tenant(Protocol):
    def on_chance(self) -> None:
        """Something changed that may let a connection have RDMA."""


def _present_device_indexes() -> set[int]:
    from rdmad.verbs import ibverbs

    try:
        return ibverbs.device_indexes()
    except OSError:
        return set()


class Session:
    def __init__(self, paths: tuple[str, ...]) -> None:
        self.paths = paths
        self.holdings = adapter.by_daemon.setdefault(paths, Holdings())
        self.holdings.sessions.add(self)
        self.stations: dict[str, Station] = {}
        self.lines = DaemonLines(paths, self._subscribe_anew)
        self.tried_to_subscribe = asyncio.Event()
        self.registering = asyncio.Lock()
        self._fetching = asyncio.Lock()
        self._tenants: set[Tenant] = set()
        self._tenants_changed = Signal()
        self._event_line: DaemonLine | None = None
        self._owed: dict[tuple[str, str], None] = {}  # Releases that the daemon was not there to hear.
        self._closings: set[asyncio.Task[None]] = set()
        self._key = (asyncio.get_running_loop(), paths)
        spawn(self._live())

    @classmethod
    def current(cls, paths: tuple[str, ...]) -> "Session":
        key = (asyncio.get_running_loop(), paths)
        if key not in sessions:
            sessions[key] = cls(paths)
        return sessions[key]

    def enter(self, tenant: Tenant) -> None:
        self._tenants.add(tenant)
        self._tenants_changed.notify()

    def leave(self, tenant: Tenant) -> None:
        self._tenants.discard(tenant)
        self._tenants_changed.notify()

    def _subscribe_anew(self) -> None:
        """The answer to that shows that the daemon is back, and starts the catching up."""
        self.tried_to_subscribe.set()
        if self._event_line:
            self._event_line.close()

    async def pin(self, pin_id: str, device_id: str, size_bytes: int) -> None:
        """Traffic does not stop for want of a daemon. It hears of the pin when it is back."""
        self.holdings.booked.add(("Unpin", pin_id))
        try:
            await self.lines.call("Pin", {"id": pin_id, "device_id": device_id, "size_bytes": size_bytes})
        except NoAnswer:
            pass  # It may yet be entered.
        except NoDaemon:
            self.holdings.booked.discard(("Unpin", pin_id))

    async def release(self, method: str, object_id: str, seconds: float = ANSWER_SECONDS) -> None:
        """Close or Unpin. If the daemon is away, it hears of it when it is back."""
        key = (method, object_id)
        if key in self.holdings.booked or key in self._owed:
            self.holdings.booked.discard(key)
            self._owed[key] = None
            with contextlib.suppress(NoDaemon):
                with contextlib.suppress(Problem):
                    await self.lines.call(method, {"id": object_id}, seconds)
                self._owed.pop(key, None)

    async def station(self, device_id: str, seconds: float) -> Station:
        if device_id not in self.stations:
            device = Device.model_validate(
                (await self.lines.setup_call("GetDevice", {"name": device_id}, seconds))["device"]
            )
            if device_id not in self.stations:
                self.stations[device_id] = Station(self.holdings.adapter_for(device, self))
        return self.stations[device_id]

    async def slab(self, slab_id: str, seconds: float) -> Slab:
        slabs = self.holdings.slabs
        if slab_id not in slabs:
            async with self._fetching:
                if slab_id not in slabs:
                    with self.lines.line() as line:
                        await line.call("FetchSlab", {"id": slab_id}, seconds)
                        descriptor = line.take_descriptor()
                    try:
                        slabs.setdefault(slab_id, Slab(map_slab(descriptor), self.holdings))
                    finally:
                        os.close(descriptor)
        return slabs[slab_id]

    def _is_needed(self) -> bool:
        return bool(self._tenants) or any(station.adapter.pins for station in self.stations.values())

    async def _live(self) -> None:
        listening = spawn(self._listen())
        try:
            while await self._tenants_changed.until(self._is_needed, IDLE_SECONDS):
                await self._tenants_changed.until(lambda: not self._tenants)
                if self._is_needed():
                    await self._tenants_changed.until(lambda: self._tenants, IDLE_SECONDS)
        finally:
            sessions.pop(self._key, None)
            listening.cancel()
            # When the loop shuts down, the connections are being cancelled too, and still need their lines.
            await self._tenants_changed.until(lambda: not self._tenants, ANSWER_SECONDS)
            for device_id in list(self.stations):
                self._close_station(device_id)
            await asyncio.gather(listening, *self._closings, return_exceptions=True)
            # The loop's end may have cut some releases short.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_RELEASES_SECONDS):
                    for method, object_id in list(self._owed):
                        await self.release(method, object_id)
            self.holdings.sessions.discard(self)
            if not self.holdings.sessions:
                for slab_id in list(self.holdings.slabs):
                    self.holdings.release_slab(slab_id)
            self.lines.close()

    def _close_station(self, device_id: str) -> None:
        async def close(station: Station) -> None:
            await station.close(_REMOVED)
            if self.holdings.leave_adapter(station.adapter, self):
                await station.adapter.run(station.adapter.close)
                for pin_id in list(station.adapter.pins):
                    await self.release("Unpin", pin_id)

        if station := self.stations.pop(device_id, None):
            task = spawn(close(station))
            self._closings.add(task)
            task.add_done_callback(self._closings.discard)

    async def _listen(self) -> None:
        failures = 0
        jitter = random.Random()
        while True:
            try:
                with contextlib.closing(DaemonLine(self.paths)) as line:
                    self._event_line = line
                    async for reply in line.stream("Subscribe", {}):
                        event = Event.model_validate(reply["event"])
                        if event.kind == "subscribed":
                            self.lines.hang = None
                            if self.tried_to_subscribe.is_set():
                                await self._catch_up()
                            self.tried_to_subscribe.set()
                            failures = 0
                        self._on_event(event)
            except (NoDaemon, Problem):
                self.tried_to_subscribe.set()
            await self._look_for_removals()
            await asyncio.sleep(
                full_jitter_seconds(failures, FIRST_RECONNECT_SECONDS, LONGEST_RECONNECT_SECONDS, jitter)
            )
            failures += 1

    def _on_event(self, event: Event) -> None:
        match event.kind:
            case "port_down" if station := self.stations.get(event.device_id or ""):
                station.fail_links(
                    Refusal(Reason.PORT_DOWN, f"port {event.port} of {event.device} went down"), event.port
                )
            case "device_removed":
                self._close_station(event.device_id or "")
            case "offer_lapsed" if event.connection and ("Close", event.connection) not in self.holdings.booked:
                # Its answer never reached us, as when the call that asked for it was cancelled.
                self._owed["Close", event.connection] = None
                spawn(self.release("Close", event.connection))
            case "slabs_released":
                for slab_id in event.slabs or ():
                    self.holdings.release_slab(slab_id)
            case "port_up" | "device_added" | "device_ready" | "gids_changed":
                for tenant in list(self._tenants):
                    tenant.on_chance()

    async def _look_for_removals(self) -> None:
        """With no daemon to say so. A removal waits for us, so we must not miss one."""
        real = {
            key: each.adapter.device.index for key, each in self.stations.items() if not each.adapter.device.simulated
        }
        if real:
            present = await asyncio.to_thread(_present_device_indexes)
            for device_id, index in real.items():
                if index not in present:
                    self._close_station(device_id)

    async def _reattach(self) -> None:
        """For the whole process, since that is what the daemon knows as the holder."""
        holdings = self.holdings
        pins = [
            {"id": pin_id, "device_id": device_id, "size_bytes": size_bytes}
            for device_id, each in holdings.adapters.copy().items()
            for pin_id, size_bytes in each.pins.copy().items()
        ]
        holdings.booked.update(("Unpin", str(pin["id"])) for pin in pins)
        connections = [name for method, name in holdings.booked.copy() if method == "Close"]
        held: dict[str, list[Any]] = {"connections": connections, "slabs": list(holdings.slabs), "pins": pins}
        starts = range(0, max(1, *map(len, held.values())), MAX_IDS_IN_ONE_CALL)
        for start in starts:
            part = {name: items[start : start + MAX_IDS_IN_ONE_CALL] for name, items in held.items()}
            reply = await self.lines.call("Reattach", {**part, "last": start == starts[-1]})
            self._on_event(Event(kind="slabs_released", slabs=reply["released"]))
        # A buffer that was let go of meanwhile may have been entered after its Unpin.
        live = {pin_id for each in holdings.adapters.copy().values() for pin_id in each.pins.copy()}
        for pin_id in {str(pin["id"]) for pin in pins} - live:
            holdings.booked.add(("Unpin", pin_id))
            await self.release("Unpin", pin_id)

    async def _catch_up(self) -> None:
        """Makes up for the events that were missed."""
        for method, object_id in list(self._owed):
            await self.release(method, object_id)
        await self._reattach()
        for device_id in list(self.stations):
            try:
                device = Device.model_validate((await self.lines.call("GetDevice", {"name": device_id}))["device"])
            except NotFound:
                self._close_station(device_id)
                continue
            for port in device.ports:
                if port.state != "active":
                    self._on_event(Event(kind="port_down", device=device.name, device_id=device_id, port=port.number))
        self._on_event(Event(kind="device_ready"))


sessions: dict[tuple[asyncio.AbstractEventLoop, tuple[str, ...]], Session] = {}
os.register_at_fork(after_in_child=sessions.clear)
