"""Links that keep dropping. Each drop ends the jobs on the link, even if it is back a moment later."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.checks.ports import severity_of_loss
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot

MIN_DROPS = 3


def _rule(node: Snapshot) -> Iterator[Finding]:
    for name, worked in node.past.devices.items():
        for number, port in worked.ports.items():
            if (drops := port.drops_of_late(node.now)) >= MIN_DROPS:
                subject, text = f"{name}/{number}", f"The link has dropped {drops} times within an hour."
                fix = (
                    "Reseat or replace the cable and its transceivers, unless the subnet manager's log explains it. "
                    f"Then: rdmactl health --clear {subject}"
                )
                since = port.drops[MIN_DROPS - 1 - drops]
                yield Finding(
                    "link_flapping",
                    severity_of_loss(node.expected, subject, port.rate_gbps),
                    subject,
                    text,
                    fix,
                    since=since,
                )


CHECK = Check("flaps", ("link_flapping",), _rule, rank=3)
