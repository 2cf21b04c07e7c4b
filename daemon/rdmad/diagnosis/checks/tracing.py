"""Whether a program's death would be seen."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot

_FIX = "See systemctl status rdmad-root. If it is meant to be off, put tracing_off in doctor.ignore."


def _rule(node: Snapshot) -> Iterator[Finding]:
    status = node.status
    if not status or all(device.index is None for device in node.devices):
        return
    if status.tracing == "off":
        text = f"A program that dies leaves no record, since tracing is off: {status.tracing_detail}."
        yield Finding("tracing_off", "warning", "rdmad", text, _FIX)
    elif status.tracing_gaps:
        text = f"Tracing does not see: {'; '.join(status.tracing_gaps)}."
        yield Finding("tracing_off", "warning", "rdmad", text, "Read journalctl -u rdmad-root -u rdmad.")


CHECK = Check("tracing", ("tracing_off",), _rule)
