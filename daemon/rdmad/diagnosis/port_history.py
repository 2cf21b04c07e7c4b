"""What only somebody who has watched the ports can know: which have worked, how fast, and when they dropped."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from pydantic import BaseModel

from rdmad.diagnosis.counter_history import Counted
from rdmad.diagnosis.findings import CLOCK_SLACK_SECONDS, Finding, is_recent
from rdmad.protocol.devices import Device
from rdmad.verbs.profiles import profile_of

FLAP_SECONDS = 3600
MAX_DROPS_KEPT = 64
MAX_DEVICES_KEPT = 1024
# A device with more stands for a switch, whose ports come and go with virtual functions.
MAX_PORTS_OF_ADAPTER = 8


def is_the_nodes_own(device: Device) -> bool:
    """A pod may take a virtual function away, so nothing that befalls one may drain the node."""
    return not (device.virtual_function or device.not_a_rail) and len(device.ports) <= MAX_PORTS_OF_ADAPTER


class WorkedPort(BaseModel):
    lost_at: float | None = None
    drops: list[float] = []
    rate_gbps: float | None = None  # Its best.
    in_this_boot: bool = True
    is_awaited: bool = False  # It worked until the boot, and has not yet since.

    def drops_of_late(self, now: float) -> int:
        return sum(is_recent(at, now, FLAP_SECONDS) for at in self.drops)


class WorkedDevice(BaseModel):
    guid: str
    is_software: bool = False
    is_carried: bool = False  # Over from an earlier boot.
    ports: dict[int, WorkedPort] = {}

    @property
    def in_this_boot(self) -> bool:
        return any(port.in_this_boot for port in self.ports.values())


def _is_in(bond: Device, gone: WorkedDevice) -> bool:
    """A RoCE bond takes the place of one card's functions, whose GUIDs differ only in their last digit."""
    return bool(gone.guid) and bond.guid[:-1] == gone.guid[:-1]


class PortHistory(BaseModel):
    """It is stored as it is. Any change needs a new version."""

    version: Literal[1, 2] = 2  # The fields that the second has added have defaults that are true of the first.
    earlier_boots: int = 0
    boot_id: str = ""
    source: str = ""  # The folder that stands for /sys.
    devices: dict[str, WorkedDevice] = {}
    cleared: dict[str, float] = {}  # When the operator last cleared each device or port, or under "" all.
    excused: list[str] = []  # Ports that the operator has cleared, which may differ from their like.
    failures: list[Finding] = []  # The daemon's last, of the kinds that nobody else can find.

    def in_new_boot(self, boot_id: str) -> "PortHistory":
        def carried(port: WorkedPort) -> WorkedPort:
            is_awaited = port.is_awaited or not port.lost_at
            lost_at = None if is_awaited else port.lost_at
            return WorkedPort(lost_at=lost_at, rate_gbps=port.rate_gbps, in_this_boot=False, is_awaited=is_awaited)

        devices = {
            name: each.model_copy(
                update={"is_carried": True, "ports": {number: carried(port) for number, port in each.ports.items()}}
            )
            for name, each in self.devices.items()
        }
        kept = {"source": self.source, "excused": self.excused, "earlier_boots": self.earlier_boots + 1}
        return PortHistory.model_validate(kept | {"boot_id": boot_id, "devices": devices})

    def worked(self, subject: str) -> WorkedPort | None:
        name, _, number = subject.partition("/")
        return self._port(name, int(number)) if number.isdecimal() else None

    def is_excused(self, subject: str) -> bool:
        return subject in self.excused

    def observe(self, devices: Iterable[Device], now: float) -> None:
        self._forget_the_future(now)
        present = {device.name: device for device in devices}
        self._follow_guids(present)
        self._forget_other_hardware(present)
        for device in present.values():
            self._enter(device)
        bonds = [device for device in present.values() if "_bond_" in device.name]
        self.keep_only(lambda name: name in present or not any(_is_in(bond, self.devices[name]) for bond in bonds))
        for name, worked in self.devices.items():
            ports = {port.number: port for port in present[name].ports} if name in present else {}
            for number, worked_port in worked.ports.items():
                if (port := ports.get(number)) and port.lent:
                    worked_port.lost_at, worked_port.drops = None, []  # Each move between namespaces takes it down.
                elif port and port.works:
                    self.note_return(name, number)
                    worked_port.rate_gbps = max(worked_port.rate_gbps or 0, port.rate_gbps or 0) or None
                else:
                    self.note_drop(name, number, now)

    def _enter(self, device: Device) -> None:
        if not is_the_nodes_own(device):
            self.devices.pop(device.name, None)
        elif working := [port for port in device.ports if port.works]:
            if device.name not in self.devices and len(self.devices) < MAX_DEVICES_KEPT:
                self.devices[device.name] = WorkedDevice(
                    guid=device.guid, is_software=profile_of(device.driver).is_software
                )
            for port in working if device.name in self.devices else ():
                self.devices[device.name].ports.setdefault(port.number, WorkedPort())

    def _forget_other_hardware(self, present: Mapping[str, Device]) -> None:
        """A disk's image may have been copied from another machine. A software device does not outlive a boot."""
        guids = {device.guid for device in present.values()}
        earlier = {name: each for name, each in self.devices.items() if not each.in_this_boot}
        works = any(port.works for each in present.values() if is_the_nodes_own(each) for port in each.ports)
        is_another = works and not any(each.guid in guids for each in self.devices.values() if each.is_carried)
        gone = {name for name, each in earlier.items() if name not in present and each.is_software}
        self.keep_only(lambda name: name not in gone and not (is_another and name in earlier))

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
            port.lost_at, port.drops = now, [*port.drops[1 - MAX_DROPS_KEPT :], *[now] * port.in_this_boot]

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
            port.lost_at, port.in_this_boot, port.is_awaited = None, True, False

    def _follow_guids(self, present: Mapping[str, Device]) -> None:
        """udev renames devices, and the kernel numbers them anew at each boot, leaving no gap for one that is dead."""
        counts = Counter(device.guid for device in present.values())
        name_now = {
            each.guid: name for name, each in present.items() if each.guid.strip("0:") and counts[each.guid] == 1
        }
        known = Counter(each.guid for each in self.devices.values())
        moved = {
            name: name_now[each.guid]
            for name, each in self.devices.items()
            if each.guid in name_now and known[each.guid] == 1
        }
        taken = set(moved.values())
        self.devices = {
            moved.get(name) or (f"{name}@{each.guid}" if name in taken else name): each
            for name, each in self.devices.items()
        }
        for name, each in self.devices.items():
            if name in present and each.in_this_boot:
                each.guid = present[name].guid  # A card that was replaced, once it works.

    def keep_only(self, is_wanted: Callable[[str], bool]) -> None:
        self.devices = {name: each for name, each in self.devices.items() if is_wanted(name)}

    def clear(self, name: str | None, port: int | None, now: float) -> None:
        """One port, one device, or with no name everything."""
        if name and port is not None:
            self.cleared[f"{name}/{port}"] = now
            (self.devices[name].ports if name in self.devices else {}).pop(port, None)
            return
        self.devices = {other: each for other, each in self.devices.items() if name and other != name}
        self.cleared = (self.cleared if name else {}) | {name or "": now}

    def excuse(self, subjects: Iterable[str]) -> None:
        self.excused = list(dict.fromkeys([*self.excused, *subjects]))[-MAX_DEVICES_KEPT:]

    def cleared_at(self, name: str) -> float:
        return max(self.cleared.get(name, 0), self.cleared.get("", 0))
