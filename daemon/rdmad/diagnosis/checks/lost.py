"""Ports and devices that have worked in this boot, and are now gone."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.checks.ports import advice_for, severity_of_loss
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot


def _rule(node: Snapshot) -> Iterator[Finding]:
    present = {device.name: device for device in node.devices}
    for name, worked in node.past.devices.items():
        lost = [
            (port.lost_at, number, severity_of_loss(node.expected, f"{name}/{number}", port.rate_gbps))
            for number, port in worked.ports.items()
            if port.lost_at
        ]
        if lost and name not in present:
            fix = f"Look for the adapter with lspci, and read dmesg. If that was meant: rdmactl health --clear {name}"
            text, worst = "The device has worked in this boot, and is gone.", min(each[2] for each in lost)
            yield Finding("port_lost", worst, name, text, fix, since=min(lost)[0])
            continue
        for lost_at, number, severity in lost:
            port = next((each for each in present[name].ports if each.number == number), None)
            now = "gone" if not port else "without an address" if port.state == "active" else port.state
            advice = advice_for(present[name], port) if port else "Read dmesg."
            fix = f"{advice} If that was meant: rdmactl health --clear {name}/{number}"
            text = f"The port has worked in this boot, and is now {now}."
            yield Finding("port_lost", severity, f"{name}/{number}", text, fix, since=lost_at)


CHECK = Check("lost ports", ("port_lost",), _rule, rank=2)
