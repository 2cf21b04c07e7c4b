"""PCI functions in sysfs. All of it blocks."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

from rdmad.host import sysfs

ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
BRIDGE_CLASS = 0x0604
NVIDIA, AMD = 0x10DE, 0x1002
# AMD's VGA class is left out, as it is mostly a server's console or a desktop.
_GPU_CLASSES = {NVIDIA: (0x0300, 0x0302), AMD: (0x0380, 0x1200)}

# From the kernel's pci_regs.h and p2pdma.c.
_UNPRIVILEGED_BYTES, _FIRST_EXTENDED, _CONFIG_BYTES = 64, 0x100, 4096
_ACS_ID, _ACS_CONTROL_AT = 0x0D, 6
_REDIRECTS = 0x04 | 0x08 | 0x20  # Requests, completions, and egress control.


def functions(root: Path, *classes: int) -> Iterator[tuple[Path, int]]:
    """Those of these classes, each with its own. A class is given without its programming interface."""
    parent = root / "bus/pci/devices"
    for address in sysfs.names_in(parent):
        if (kind := (sysfs.read_number(f"{parent}/{address}/class") or 0) >> 8) in classes:
            yield parent / address, kind


def is_passed_through(folder: Path) -> bool:
    return (folder / "driver").resolve().name == "vfio-pci"


def way_to(folder: Path) -> list[str]:
    """The addresses of the bridges from the root port on, and last its own."""
    return [part for part in folder.resolve().parts if ADDRESS.fullmatch(part)]


def _redirects(config: bytes) -> bool:
    at = _FIRST_EXTENDED
    for _ in range(_CONFIG_BYTES // 8):  # A broken list may run in a circle.
        if not _FIRST_EXTENDED <= at <= len(config) - 8:
            break
        header, control = struct.unpack_from(f"<I{_ACS_CONTROL_AT - 4}xH", config, at)
        if header & 0xFFFF == _ACS_ID:
            return bool(control & _REDIRECTS)
        at = header >> 20 & 0xFFC
    return False


def redirecting_bridges(root: Path) -> list[str] | None:
    """Those whose access control services send traffic between peers to the CPU. None without the privilege."""
    found = []
    for folder, _ in functions(root, BRIDGE_CLASS):
        try:
            config = (folder / "config").read_bytes()
        except OSError:
            continue
        if len(config) <= _UNPRIVILEGED_BYTES:
            return None
        found += [folder.name] * _redirects(config)
    return found


def gpus(root: Path) -> Iterator[tuple[Path, int]]:
    """Those that can compute, each with its vendor."""
    for folder, kind in functions(root, *_GPU_CLASSES[NVIDIA], *_GPU_CLASSES[AMD]):
        vendor = sysfs.read_number(folder / "vendor")
        if vendor and kind in _GPU_CLASSES.get(vendor, ()) and not is_passed_through(folder):
            yield folder, vendor


def switch_managers(root: Path) -> list[str]:
    return [each.name for each, _ in functions(root, sysfs.INFINIBAND_CLASS) if sysfs.manages_switches(each.resolve())]


def model_of(function: Path) -> str | None:
    ids = [sysfs.read(function / name) for name in ("vendor", "device")]
    return ":".join(map(str, ids)) if all(ids) else None
