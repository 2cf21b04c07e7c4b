"""What only somebody who has watched the ports since the boot can know: which have worked, and when they dropped."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from pydantic import BaseModel

from rdmad.diagnosis.counter_history import Counted
from rdmad.diagnosis.findings import CLOCK_SLACK_SECONDS, Finding, is_recent
from rdmad.protocol.devices import Device

FLAP_SECONDS = 3600
MAX_DROPS_KEPT = 64
MAX_DEVICES_KEPT = 1024
# A device with more stands for a switch, whose ports come and go with virtual functions.
MAX_PORTS_OF_ADAPTER = 8


def is_the_nodes_own(device: Device) -> bool:
    """A pod may take a virtual function away, so nothing that befalls one may drain the node."""
    return not device.virtual_function and len(device.ports) <= MAX_PORTS_OF_ADAPTER


class WorkedPort(BaseModel):
    lost_at: float | None = None
    drops: list[float] = []
    rate_gbps: float | None = None

    def drops_of_late(self, now: float) -> int:
        return sum(is_recent(at, now, FLAP_SECONDS) for at in self.drops)


class WorkedDevice(BaseModel):
    guid: str
    ports: dict[int, WorkedPort] = {}


def _is_in(bond: Device, gone: WorkedDevice) -> bool:
    """A RoCE bond takes the place of one card's functions, whose GUIDs differ only in their last digit."""
    return bool(gone.guid) and bond.guid[:-1] == gone.guid[:-1]


class PortHistory(BaseModel):
    """It is stored as it is. Any change needs a new version."""

    version: Literal[1] = 1
    boot_id: str = ""
    source: str = ""  # The folder that stands for /sys.
    devices: dict[str, WorkedDevice] = {}
    cleared: dict[str, float] = {}  # When the operator last cleared each device, or under "" all.
    failures: list[Finding] = []  # The daemon's last, of the kinds that nobody else can find.

    def observe(self, devices: Iterable[Device], now: float) -> None:
        self._forget_the_future(now)
        present = {device.name: device for device in devices}
        for name, device in present.items():
            if name not in self.devices:
                self._follow_rename(device, present)
            working = [port for port in device.ports if port.works] if is_the_nodes_own(device) else []
            if working and name not in self.devices and len(self.devices) < MAX_DEVICES_KEPT:
                self.devices[name] = WorkedDevice(guid=device.guid)
            for port in working if name in self.devices else ():
                if port.number not in self.devices[name].ports:
                    self.devices[name].ports[port.number] = WorkedPort(rate_gbps=port.rate_gbps)
        bonds = [device for device in present.values() if "_bond_" in device.name]
        self.keep_only(lambda name: name in present or not any(_is_in(bond, self.devices[name]) for bond in bonds))
        for name, worked in self.devices.items():
            numbers = [port.number for port in present[name].ports if port.works] if name in present else []
            for number in worked.ports:
                self.note_return(name, number) if number in numbers else self.note_drop(name, number, now)

    def _forget_the_future(self, now: float) -> None:
        """A clock that was fast has been set right. Else its drops would count again when their time came."""
        self.cleared = {name: min(at, now) for name, at in self.cleared.items()}
        for port in (port for worked in self.devices.values() for port in worked.ports.values()):
            port.drops = [at for at in port.drops if at < now + CLOCK_SLACK_SECONDS]
            port.lost_at = port.lost_at and min(port.lost_at, now)

    def _port(self, name: str, number: int) -> WorkedPort | None:
        return self.devices[name].ports.get(number) if name in self.devices else None

    def note_drop(self, name: str, number: int, now: float) -> None:
        if (port := self._port(name, number)) and port.lost_at is None:
            port.lost_at, port.drops = now, [*port.drops[1 - MAX_DROPS_KEPT :], now]

    def note_counted_drops(self, counters: Mapping[str, Counted], now: float) -> None:
        """The port itself counts those that were too short to be seen."""
        for name, worked in self.devices.items():
            for number, port in worked.ports.items():
                counted = counters.get(f"{name}/{number}")
                unseen = counted.in_last_hour["link_downed"] - port.drops_of_late(now) if counted else 0
                if counted and unseen > 0 and counted.rose_at("link_downed") == counted.read_at:
                    port.drops = [*port.drops, *[now] * min(unseen, MAX_DROPS_KEPT)][-MAX_DROPS_KEPT:]

    def note_return(self, name: str, number: int) -> None:
        if port := self._port(name, number):
            port.lost_at = None

    def _follow_rename(self, device: Device, present: dict[str, Device]) -> None:
        if device.guid.strip("0:"):
            gone = (name for name, each in self.devices.items() if each.guid == device.guid and name not in present)
            if old_name := next(gone, None):
                self.devices[device.name] = self.devices.pop(old_name)

    def keep_only(self, is_wanted: Callable[[str], bool]) -> None:
        self.devices = {name: each for name, each in self.devices.items() if is_wanted(name)}

    def clear(self, name: str | None, port: int | None, now: float) -> None:
        """One port, one device, or with no name everything."""
        if name and port is not None:
            (self.devices[name].ports if name in self.devices else {}).pop(port, None)
            return
        self.devices = {other: each for other, each in self.devices.items() if name and other != name}
        self.cleared = (self.cleared if name else {}) | {name or "": now}

    def cleared_at(self, name: str) -> float:
        return max(self.cleared.get(name, 0), self.cleared.get("", 0))
