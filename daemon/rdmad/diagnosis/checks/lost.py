"""Ports and devices that have worked, and are now gone."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.checks.ports import advice_for, severity_of_loss
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.port_history import WorkedPort
from rdmad.diagnosis.snapshot import Snapshot


def _finding(node: Snapshot, subject: str, port: WorkedPort, port_subject: str, state: str, advice: str) -> Finding:
    """A port that was well until the boot gets time to come up. One that was lost before it gets none."""
    text = (
        f"The {'port' if '/' in subject else 'device'} has worked {'in this' if port.in_this_boot else 'before this'}"
    )
    text, fix = f"{text} boot, and is {state}.", f"{advice} If that was meant: rdmactl health --clear {subject}"
    if port.is_awaited and node.is_starting:
        return Finding("port_awaited", "warning", subject, text, fix)
    severity = severity_of_loss(node.expected, port_subject, port.rate_gbps)
    return Finding("port_lost", severity, subject, text, fix, since=port.lost_at)


def _rule(node: Snapshot) -> Iterator[Finding]:
    present = {device.name: device for device in node.devices}
    for name, worked in node.past.devices.items():
        lost = {f"{name}/{number}": (number, port) for number, port in worked.ports.items() if port.lost_at}
        if lost and name not in present:
            advice = "Look for the adapter with lspci, and read dmesg."
            found = (_finding(node, name, port, subject, "gone", advice) for subject, (_, port) in lost.items())
            yield min(found, key=lambda each: (each.severity, each.since or 0))
            continue
        for subject, (number, worked_port) in lost.items():
            port = next((each for each in present[name].ports if each.number == number), None)
            now = "gone" if not port else "without an address" if port.state == "active" else port.state
            advice = advice_for(present[name], port) if port else "Read dmesg."
            yield _finding(node, subject, worked_port, subject, f"now {now}", advice)


CHECK = Check("lost ports", ("port_lost", "port_awaited"), _rule, rank=2)
