"""Reads from the host's files what the checks need. There is a reader for each field of `Host`, and all block."""

import contextlib
import itertools
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rdmad.diagnosis.checks.memlock import LAUNCHER_FIXES
from rdmad.diagnosis.snapshot import Adapter, BareFunction, DeviceFile, Gpu, PcieLink, Snapshot, Verbs
from rdmad.host import cgroups, launchers, pci, sysfs
from rdmad.protocol.devices import Device
from rdmad.protocol.usage import CgroupLimit

MAX_LANES = 32
FIRST_KERNEL_WITH_DMA_BUF = (5, 12)

_INFINIBAND_CLASSES = (sysfs.INFINIBAND_CLASS, 0x0C06)
_ETHERNET_CLASS, _MELLANOX = 0x0200, 0x15B3
_DATA_DIRECT = "0x15b3:0x2100"
# Where NCCL, RCCL and UCX look.
_PEER_MEMORY_MODULES = {
    pci.NVIDIA: (
        "module/nvidia_peermem",
        "module/nv_peer_mem",
        "kernel/mm/memory_peers/nv_mem",
        "kernel/mm/memory_peers/nv_mem_nc",
    ),
    pci.AMD: ("kernel/mm/memory_peers/amdkfd", "kernel/memory_peers/amdkfd", "memory_peers/amdkfd"),
}


class Roots(NamedTuple):
    """The folders that stand for /sys, /proc and /dev. A captured tree has only the first, and the simulator none."""

    sys: Path | None = None
    proc: Path | None = None
    dev: Path | None = None

    def folders(self, devices: list[Device]) -> Iterator[tuple[Device, Path]]:
        for device in devices:
            if self.sys and not device.simulated:
                yield device, sysfs.device_folder(self.sys, device.name)


LIVE = Roots(sysfs.LIVE_ROOT, Path("/proc"), Path("/dev"))


def _link(function: Path, which: str) -> PcieLink | None:
    lanes = sysfs.read_number(function / f"{which}_link_width") or 0
    speed = re.match(r"[0-9]+(\.[0-9]+)?", sysfs.read(function / f"{which}_link_speed") or "")
    return PcieLink(lanes, float(speed[0])) if speed and 0 < lanes <= MAX_LANES else None


def _adapter(device: Device, folder: Path) -> Adapter:
    function = (folder / "device").resolve()
    pci_path = pci.way_to(function) if pci.ADDRESS.fullmatch(function.name) else []
    if device.virtual_function:  # There may be hundreds, and no check asks about their hardware.
        return Adapter(pci_path, None, None, None, None, None, {})
    # Only some drivers name the board.
    ids = [sysfs.read(function / name) for name in ("vendor", "device", "subsystem_device")]
    board = sysfs.read(folder / "board_id") or (":".join(map(str, ids)) if all(ids) else None)
    errors = {
        kind: int(total[1])
        for kind in ("fatal", "nonfatal", "correctable")
        if (total := re.search(r"(?m)^TOTAL_ERR_\w+ ([0-9]+)$", sysfs.read(function / f"aer_dev_{kind}") or ""))
    }
    links = _link(function, "current"), _link(function, "max"), _link(function.parent, "max")
    return Adapter(pci_path, board, pci.model_of(function), *links, errors)


def adapters(roots: Roots, node: Snapshot) -> dict[str, Adapter]:
    return {device.name: _adapter(device, folder) for device, folder in roots.folders(node.devices)}


def _exports_dma_buf(root: Path, vendor: int) -> bool:
    if vendor == pci.AMD:
        return (root / "module/amdgpu").exists()
    taint = sysfs.read(root / "module/nvidia/taint")
    return taint is not None and "P" not in taint  # Only the open module does, and P marks the proprietary one.


def gpus(roots: Roots, node: Snapshot) -> list[Gpu]:
    if not (root := roots.sys):
        return []
    release = sysfs.read(roots.proc / "sys/kernel/osrelease") if roots.proc else None
    is_new_enough = not release or tuple(map(int, re.findall(r"[0-9]+", release)[:2])) >= FIRST_KERNEL_WITH_DMA_BUF
    return [
        Gpu(
            "amd" if vendor == pci.AMD else "nvidia",
            pci.way_to(folder),
            any((root / path).exists() for path in _PEER_MEMORY_MODULES[vendor]),
            is_new_enough and _exports_dma_buf(root, vendor),
        )
        for folder, vendor in pci.gpus(root)
    ]


def redirecting_bridges(roots: Roots, node: Snapshot) -> list[str] | None:
    is_needed = roots.sys and not (node.hardware and node.hardware.redirecting_bridges is not None)
    return pci.redirecting_bridges(roots.sys) if roots.sys and is_needed and any(pci.gpus(roots.sys)) else None


def adapters_without_device(roots: Roots, node: Snapshot) -> list[BareFunction]:
    """A function that was handed to a virtual machine or a pod is not ours to drive."""
    return [
        BareFunction(folder.name, pci.model_of(folder), kind in _INFINIBAND_CLASSES)
        for folder, kind in (pci.functions(roots.sys, _ETHERNET_CLASS, *_INFINIBAND_CLASSES) if roots.sys else ())
        if (kind in _INFINIBAND_CLASSES or sysfs.read_number(folder / "vendor") == _MELLANOX)
        and not ((folder / "infiniband").exists() or pci.is_passed_through(folder) or (folder / "physfn").exists())
    ]


def has_data_direct(roots: Roots, node: Snapshot) -> bool:
    """ConnectX-8 has a function of its own for that, beside the GPU."""
    drivers = roots.sys / "bus/pci/drivers/mlx5_ib" if roots.sys else None
    return bool(drivers and any(pci.model_of(drivers / each) == _DATA_DIRECT for each in sysfs.names_in(drivers)))


def booted_at(roots: Roots, node: Snapshot) -> float | None:
    seconds = sysfs.read_number(roots.proc / "uptime") if roots.proc else None
    return None if seconds is None else time.time() - seconds


def has_exclusive_namespaces(roots: Roots, node: Snapshot) -> bool:
    return bool(roots.sys and sysfs.has_exclusive_namespaces(roots.sys))


def indexes_with_provider() -> set[int] | None:
    from rdmad.verbs import abi, ibverbs  # A host without devices never pays for parsing the declarations.

    try:
        abi.library()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        return ibverbs.device_indexes()
    return set()


def _device_file(path: Path, has_provider: bool) -> DeviceFile:
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    return DeviceFile(str(path), mode, os.access(path, os.R_OK | os.W_OK), has_provider)


def verbs(roots: Roots, node: Snapshot) -> Verbs | None:
    indexes = {device.name: device.index for device in node.devices if device.index is not None}
    if not (roots.sys and roots.dev and indexes):
        return None
    classes, listed = roots.sys / "class/infiniband_verbs", indexes_with_provider()
    files = {
        device: _device_file(roots.dev / "infiniband" / name, indexes[device] in (listed or ()))
        for name in sysfs.names_in(classes)
        if (device := sysfs.read(classes / name / "ibdev") or "") in indexes
    }
    return Verbs(classes.is_dir(), files, listed is not None)


def free_blocks_by_order(roots: Roots, node: Snapshot) -> list[int]:
    text = sysfs.read(roots.proc / "buddyinfo") if roots.proc else None
    zones = [line.split() for line in (text or "").splitlines()]
    counts = [map(int, zone[4:]) for zone in zones if zone[3:4] in (["Normal"], ["DMA32"])]
    return [sum(of_order) for of_order in itertools.zip_longest(*counts, fillvalue=0)]


def launcher_memlock_bytes(roots: Roots, node: Snapshot) -> dict[str, int | None]:
    return dict(launchers.running(LAUNCHER_FIXES)) if roots.proc and node.devices else {}


def unit_memlock_bytes(roots: Roots, node: Snapshot) -> dict[str, int | None]:
    limited = {each.unit for each in node.holders if each.unit and each.memlock_limit_bytes is not None}
    return launchers.memlock_bytes_of_units(limited if roots.proc else set())


def cgroup_limits(roots: Roots, node: Snapshot) -> list[CgroupLimit]:
    if not roots.sys:
        return []
    root = cgroups.rdma_root(roots.sys / "fs/cgroup")
    return [limit for cgroup in cgroups.with_controller(root) for limit in cgroups.limits_of(root, cgroup)]


Reader = Callable[[Roots, Snapshot], object]

OF_THE_NODE: tuple[Reader, ...] = (
    *(adapters, gpus, redirecting_bridges, adapters_without_device),
    *(booted_at, has_data_direct, has_exclusive_namespaces, verbs, free_blocks_by_order),
)
OF_JOBS: tuple[Reader, ...] = (launcher_memlock_bytes, unit_memlock_bytes, cgroup_limits)
