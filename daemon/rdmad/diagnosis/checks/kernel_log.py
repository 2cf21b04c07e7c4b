"""Trouble that an adapter's driver has logged."""

from collections.abc import Iterator

from rdmad.diagnosis.check import CannotCheck, Check
from rdmad.diagnosis.counter_history import HOUR_SECONDS
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.text import age_text


def _rule(node: Snapshot) -> Iterator[Finding]:
    adapters = node.host.adapters
    devices = {
        adapters[each.name].pci_path[-1]: each
        for each in node.devices
        if each.name in adapters and adapters[each.name].pci_path
    }
    if not devices:
        return
    if not node.hardware or node.hardware.driver_errors is None:
        raise CannotCheck("the kernel's log is read by rdmad-root, which is not running or cannot open /dev/kmsg")
    for address, device in devices.items():
        # A fatal error stands until the driver recovers, and any other for an hour.
        errors = [
            error
            for error in node.hardware.driver_errors
            if error.address == address
            and error.time > node.past.cleared_at(device.name)
            and (error.is_fatal or error.time > node.now - HOUR_SECONDS)
        ]
        if worst := max(errors, key=lambda error: (error.is_fatal, error.time), default=None):
            yield Finding(
                "driver_error",
                "failure" if worst.is_fatal else "warning",
                device.name,
                f"Its driver logged, {age_text(node.now - worst.time)} ago: {worst.text}",
                f"Read dmesg, and reset or replace the adapter. Then: rdmactl health --clear {device.name}",
                since=worst.time,
            )


CHECK = Check("the kernel's log", ("driver_error",), _rule)
