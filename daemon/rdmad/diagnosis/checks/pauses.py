"""Links that pause frames keep at a standstill."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.counter_history import Counted
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.text import age_text

MOST_SHARE_PAUSED = 0.5
# IEEE 802.3: one frame stops the link for at most 65,535 quanta of 512 bit times.
LONGEST_PAUSE_BITS = 65_535 * 512

_FIXES = {
    "rx": "The switch is pausing this port. Look for the slow receiver or the pause storm behind it.",
    "tx": "This adapter is pausing the switch, so the host is not taking its packets. Check its PCIe link and dmesg.",
}


def _shares(counted: Counted, rate_gbps: float | None) -> Iterator[tuple[float, str, str]]:
    """Of the time for which each direction and priority was paused. Frames alone give an upper bound."""
    for name in counted.recently.keys() - {"storms"}:
        kind, way, priority = name.split()
        if kind == "microseconds":
            yield counted.per_second(name) / 1e6, way, priority
        elif rate_gbps and f"microseconds {way} {priority}" not in counted.values:
            yield counted.per_second(name) * LONGEST_PAUSE_BITS / (rate_gbps * 1e9), way, priority


def _rule(node: Snapshot) -> Iterator[Finding]:
    for subject, _, port in node.ports():
        if not (counted := node.pauses.get(subject)):
            continue
        share, way, priority = max(_shares(counted, port.rate_gbps), default=(0, "", ""))
        if storms := counted.in_last_hour["storms"]:
            text = f"The adapter has stalled until it had to stop sending pause frames, {storms} times within an hour."
            yield Finding("pause_storm", "warning", subject, text, _FIXES["tx"])
        elif share > MOST_SHARE_PAUSED:
            what = "The link" if priority == "all" else f"Priority {priority}"
            text = f"{what} was paused for up to {min(share, 1):.0%} of the last {age_text(counted.recent_seconds)}."
            yield Finding("pause_storm", "warning", subject, text, _FIXES[way])


CHECK = Check("pauses", ("pause_storm",), _rule)
