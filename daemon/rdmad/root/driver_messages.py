"""What a driver's line in the kernel's log means. No user's program can cause a fatal one."""

import re
from typing import Literal

from rdmad.host import pci

Meaning = Literal["fatal", "warning", "recovered"]

_LINE = re.compile(rf"(?:mlx5_core|mlx4_core|bnxt_en|ice|irdma|efa) ({pci.ADDRESS.pattern})(?: \S+)?: (.*)")
_MESSAGES: dict[Meaning, tuple[str, ...]] = {
    "recovered": ("health recovery succeeded",),
    "fatal": (
        *("health recovery failed", "unrecoverable hardware error"),  # mlx5
        *("Driver is in error state", "PCI slot is unavailable"),
        *("Internal error detected", "timed out (go bit not cleared)"),  # mlx4
        *("Firmware not responding", "Firmware reset aborted", "FW STALL Detected"),  # bnxt
        *("Rebuild failed, unload and reload driver", "device is unrecoverable", "critical PE Error"),  # ice, irdma
        "The device didn't send any completion for admin cmd",  # efa
    ),
    "warning": (
        *("Health issue observed", "mlx5_pci_err_detected", "High temperature on sensors", "Cable error"),  # mlx5
        # A job's slow command can cause these two, and no recovery need follow.
        *("device's health compromised", "timeout. Will cause a leak of a command resource"),
        "Detected insufficient power on the PCIe slot",
        *("Temperature Threshold was reached", "Bad cable detected", "mlx4_pci_err_detected"),  # mlx4
        *("Detected firmware fatal condition", "Fatal firmware reset event", "Chip temperature has gone above"),  # bnxt
        "PCI I/O error detected",
    ),
}


def meaning_of(line: str) -> tuple[str, Meaning, str] | None:
    """With the PCI address, and the message without it."""
    if found := _LINE.match(line):
        for meaning, messages in _MESSAGES.items():
            if any(message in found[2] for message in messages):
                return found[1], meaning, found[2]
    return None
