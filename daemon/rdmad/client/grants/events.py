"""Listens to the daemon, acts on what it says, and makes up for what was missed while it was away."""

import asyncio
import contextlib
import random
from collections import deque
from collections.abc import Callable

from rdmad.client.grants.bookkeeping import Bookkeeping
from rdmad.client.grants.calls import Calls
from rdmad.client.grants.devices import OpenDevices
from rdmad.client.grants.holdings import Booked, Holdings
from rdmad.client.grants.namespace import is_another
from rdmad.client.grants.spare_qps import SpareQps
from rdmad.client.waiting import Signal
from rdmad.policy.backoff import full_jitter_seconds
from rdmad.protocol.errors import NotFound, Problem
from rdmad.protocol.events import Event
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.runtime.daemon_socket import ANSWER_SECONDS, DaemonSocket, NoDaemon

FIRST_RECONNECT_SECONDS = 0.05
LONGEST_RECONNECT_SECONDS = 2
MAX_FAULTS_REMEMBERED = 64


class Events:
    def __init__(
        self,
        paths: tuple[str, ...],
        holdings: Holdings,
        calls: Calls,
        bookkeeping: Bookkeeping,
        devices: OpenDevices,
        spare_qps: SpareQps,
        on_chance: Callable[[], None],
    ) -> None:
        self.has_tried = False  # To subscribe. A grant taken before that could miss its port's failure.
        self.is_in_other_namespace = False
        self.faults_heard: deque[str | None] = deque(maxlen=MAX_FAULTS_REMEMBERED)
        self._paths, self._holdings, self._calls = paths, holdings, calls
        self._bookkeeping, self._devices, self._on_chance = bookkeeping, devices, on_chance
        self._spare_qps = spare_qps
        self._tried = Signal()
        self._socket: DaemonSocket | None = None

    async def tried(self) -> None:
        if not await self._tried.until(lambda: self.has_tried, ANSWER_SECONDS):
            self._calls.note_hang()

    def _note_try(self) -> None:
        self.has_tried = True
        self._tried.notify()

    def subscribe_anew(self) -> None:
        """The answer to that shows that the daemon is back, and starts the catching up."""
        self._note_try()
        if self._socket:
            self._socket.close()

    async def listen(self) -> None:
        failures = 0
        jitter = random.SystemRandom()
        while True:
            with contextlib.suppress(NoDaemon, Problem), contextlib.closing(DaemonSocket(self._paths)) as self._socket:
                async for reply in self._socket.stream("Subscribe", {}):
                    event = Event.model_validate(reply["event"])
                    if event.kind == "subscribed":
                        self.is_in_other_namespace = is_another(event.network_namespace)
                        self._calls.note_return()
                        if self.has_tried or self._holdings.owed:
                            await self._catch_up()
                        self._note_try()
                        failures = 0
                    self._on_event(event)
            self._calls.require_own()
            self._note_try()
            await self._devices.look_for_removals()
            await asyncio.sleep(
                full_jitter_seconds(failures, FIRST_RECONNECT_SECONDS, LONGEST_RECONNECT_SECONDS, jitter)
            )
            failures += 1

    def _on_event(self, event: Event) -> None:
        poller, holdings = self._devices.pollers.get(event.device_id or ""), self._holdings
        match event.kind:
            case "port_down" if poller:
                poller.fail_paths(
                    Refusal(Reason.PORT_DOWN, f"port {event.port} of {event.device} went down"), event.port
                )
            case "device_removed":
                self._devices.close(event.device_id or "")
            case "offer_lapsed" if event.connection and event.client == holdings.client_id:
                if (connection := Booked("Close", event.connection)) not in holdings.booked:
                    holdings.owed.add(connection)  # The answer to its Open never reached us.
                    self._bookkeeping.release(connection)
            case "slabs_released":
                for slab_id in event.slabs or ():
                    holdings.release_slab(slab_id)
            case "spare_qps_revoked":
                self._spare_qps.drop_all()
            case "port_up" | "device_added" | "device_ready" | "gids_changed":
                self._on_chance()
            case "fault_injected":
                if poller:
                    poller.adapter.stalls.set(event.stall)
                self.faults_heard.append(event.fault)

    async def _catch_up(self) -> None:
        self._spare_qps.drop_all()
        await self._bookkeeping.reattach()
        for device_id, poller in list(self._devices.pollers.items()):
            try:
                device = await self._devices.describe(device_id)
            except NotFound:
                self._devices.close(device_id)
                continue
            poller.adapter.stalls.set(device.stall)
            for port in device.ports:
                if port.state != "active":
                    self._on_event(Event(kind="port_down", device=device.name, device_id=device_id, port=port.number))
        self._on_chance()
