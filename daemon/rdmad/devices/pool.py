"""The host's devices, and word of each change to them."""

from fnmatch import fnmatchcase
from typing import Protocol

from rdmad.config.settings import Config
from rdmad.devices.device import Device
from rdmad.protocol.devices import Port


class Observer(Protocol):
    def device_added(self, device: Device) -> None: ...
    def device_removed(self, device: Device) -> None: ...
    def device_renamed(self, device: Device, old_name: str) -> None: ...
    def device_ready(self, device: Device) -> None: ...
    def port_flipped(self, device: Device, port: int) -> None: ...
    def gids_changed(self, device: Device, port: int) -> None: ...


def _is_active(port: Port) -> bool:
    return port.state == "active"


class DevicePool:
    observer: Observer

    def __init__(self, config: Config) -> None:
        self.by_id: dict[str, Device] = {}
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._monitor_only = config.monitor_only
        self._settings = config.devices

    def named(self, name: str) -> Device | None:
        return next((device for device in self.by_id.values() if device.name == name), None)

    def is_wanted(self, name: str) -> bool:
        return self._settings.is_wanted(name)

    def why_kept_out(self, device: Device) -> str | None:
        if self._monitor_only:
            return "the daemon is set to monitor only"
        for pattern in self._settings.no_grants:
            if fnmatchcase(device.name, pattern) or device.guid == pattern:
                return "the config keeps it out of grants"
        return None

    def why_unusable(self, device: Device) -> str | None:
        return self.why_kept_out(device) or device.unusable_because

    def add(self, device: Device) -> None:
        if self.is_wanted(device.name):
            self.by_id[device.id] = device
            self.observer.device_added(device)

    def remove(self, device: Device) -> None:
        """A removal may be announced more than once."""
        if self.by_id.pop(device.id, None):
            self.observer.device_removed(device)

    def rename(self, device: Device, name: str) -> None:
        if name != device.name:
            old_name, device.name = device.name, name
            self.observer.device_renamed(device, old_name)

    def update_port(self, device: Device, port: Port) -> None:
        before, was_open = device.ports.get(port.number), port.number in device.open_ports
        if port == before:
            return
        device.set_port(port)
        if device.id not in self.by_id:
            return
        if was_open != (port.number in device.open_ports):
            self.observer.port_flipped(device, port.number)
        # A port that has no address here may have one in another namespace, which comes and goes with its state.
        elif before and (before.gids, before.pkeys, _is_active(before)) != (port.gids, port.pkeys, _is_active(port)):
            self.observer.gids_changed(device, port.number)
