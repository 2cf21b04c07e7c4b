"""An adapter's PCIe link: its width, its speed and its errors."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Adapter, PcieLink, Snapshot

# A link mends these itself, so a few since the boot mean nothing. The figure is rdmad's own.
MOST_CORRECTED_ERRORS = 1000
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}


def _text(link: PcieLink) -> str:
    return f"x{link.lanes} Gen{_GENERATIONS.get(link.gigatransfers, '?')}"


def _gbps(link: PcieLink) -> float:
    """Up to Gen2, ten bits carry eight."""
    return link.lanes * link.gigatransfers * (0.8 if link.gigatransfers <= 5 else 128 / 130)


def _degraded(name: str, adapter: Adapter, needed_gbps: float) -> Iterator[Finding]:
    now, card = adapter.link, adapter.best_link
    if not now or not card or _gbps(now) >= _gbps(card):
        return
    slot = adapter.best_link_of_slot or card
    text = f"Its PCIe link runs at {_text(now)}, which carries {_gbps(now):.0f} Gb/s"
    text += f", and the adapter can do {_text(card)}."
    if now.lanes < min(card.lanes, slot.lanes) or now.gigatransfers < min(card.gigatransfers, slot.gigatransfers):
        yield Finding(
            "pcie_degraded",
            "warning",
            name,
            text,
            "Reseat the adapter and its riser, and check the BIOS's settings for the slot.",
        )
    elif _gbps(now) < needed_gbps:  # A lesser slot is no fault if the port is no faster.
        yield Finding(
            "pcie_degraded", "warning", name, f"{text} Its slot has only {_text(slot)}.", "Move it to a faster slot."
        )


def _errors(name: str, adapter: Adapter) -> Iterator[Finding]:
    counts = [
        f"{count} {kind}"
        for kind, count in adapter.pcie_errors.items()
        if count > MOST_CORRECTED_ERRORS * (kind == "correctable")
    ]
    if counts:
        text = f"Its PCIe link has had errors since the boot: {', '.join(counts)}."
        yield Finding(
            "pcie_errors", "warning", name, text, "Read dmesg for AER lines, and reseat the adapter and its riser."
        )


def _rule(node: Snapshot) -> Iterator[Finding]:
    for device, adapter in node.adapters():
        rates = [port.rate_gbps or 0 for port in device.ports if port.state == "active"]
        yield from _degraded(device.name, adapter, max(rates, default=0))
        yield from _errors(device.name, adapter)


CHECK = Check("PCIe", ("pcie_degraded", "pcie_errors"), _rule)
