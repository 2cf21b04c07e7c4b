"""Devices and ports in sysfs. Any file may be missing or fail to read, and then costs only its own value.

A read may wait on firmware, so none of this runs on the event loop.
"""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Callable, Iterable
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple

from rdmad.protocol.devices import MAX_PORT_NUMBER, Gid, GidType, NotARail, Port
from rdmad.protocol.fabrics import partition_of

LIVE_ROOT = Path("/sys")
MAX_FILE_BYTES = 16 << 10
MAX_FUNCTIONS_CACHED = 2048
INFINIBAND_CLASS = 0x0207
PORT_STATES = ("nop", "down", "init", "armed", "active", "active_defer")
_UNUSED_GIDS = {IPv6Address("::"), IPv6Address("fe80::")}
_DRIVER_OF_MODULE = {
    "mlx5_core": "mlx5",
    "mlx4_core": "mlx4",
    "bnxt_en": "bnxt_re",
    "ice": "irdma",
    "i40e": "irdma",
    "vmw_pvrdma": "pvrdma",
    "ib_qib": "qib",
}


class Identity(NamedTuple):
    guid: str
    driver: str
    numa_node: int | None
    virtual_function: bool
    not_a_rail: NotARail | None
    firmware: str | None
    pci_address: str


def read(path: str | Path) -> str | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, MAX_FILE_BYTES).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return None


def read_number(path: str | Path) -> int | None:
    """The number that the file starts with: `4: ACTIVE` is 4, and `0x1a` is 26."""
    match = re.match(r"0x[0-9a-f]+|[0-9]+", read(path) or "")
    return int(match[0], 16 if "x" in match[0] else 10) if match else None


def names_in(folder: str | Path | int) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 - a Path for each entry costs more than reading it
    except OSError:
        return []


def _numbers_in(folder: str | Path) -> list[int]:
    return sorted(int(name) for name in names_in(folder) if name.isdecimal())


def device_folder(root: Path, name: str) -> Path:
    return root / "class/infiniband" / name


def device_names(root: Path, is_wanted: Callable[[str], bool]) -> list[str]:
    return [
        name for name in names_in(root / "class/infiniband") if is_wanted(name) and device_folder(root, name).is_dir()
    ]


@functools.lru_cache(MAX_FUNCTIONS_CACHED)
def manages_switches(function: Path) -> bool:
    """An HGX board's NVSwitches are managed through InfiniBand functions. Only root can read this, and it is slow."""
    is_infiniband = (read_number(function / "class") or 0) >> 8 == INFINIBAND_CLASS
    return is_infiniband and "SW_MNG" in (read(function / "vpd") or "")


def _not_a_rail(function: Path) -> NotARail | None:
    """Hyper-V pairs its front end's function with a synthetic interface, which takes over when that is away."""
    masters = (function / "net" / name / "master/device/driver" for name in names_in(function / "net"))
    if any(each.is_symlink() and each.readlink().name == "hv_netvsc" for each in masters):
        return "front_end"
    return "switch_management" if manages_switches(function.resolve()) else None


def read_identity(folder: Path) -> Identity:
    link = folder / "device/driver"
    module = link.readlink().name if link.is_symlink() else "unknown"
    return Identity(
        guid=read(folder / "node_guid") or "",
        driver=_DRIVER_OF_MODULE.get(module, module),
        numa_node=read_number(folder / "device/numa_node"),
        virtual_function=(folder / "device/physfn").exists(),
        not_a_rail=_not_a_rail(folder / "device"),
        firmware=read(folder / "fw_ver") or None,
        pci_address=(folder / "device").resolve().name,
    )


def read_state(port_folder: str | Path) -> str:
    text = (read(f"{port_folder}/state") or "").lower()
    number = text.partition(":")[0]
    if number.isdecimal() and int(number) < len(PORT_STATES):
        return PORT_STATES[int(number)]
    return text if text in PORT_STATES else "unknown"


def read_port_states(folder: Path) -> dict[int, str]:
    return {number: read_state(f"{folder}/ports/{number}") for number in _numbers_in(f"{folder}/ports")}


def read_rate_gbps(port_folder: str | Path) -> float | None:
    match = re.match(r"[0-9]+(\.[0-9]+)?(?= Gb/sec)", read(f"{port_folder}/rate") or "")
    return float(match[0]) if match else None


def _read_gids(port_folder: Path, link_layer: str) -> list[Gid]:
    gids = []
    for index in _numbers_in(port_folder / "gids"):
        text = read(f"{port_folder}/gids/{index}") or ""
        if not text.strip("0:"):
            continue
        try:
            address = IPv6Address(text)
        except ValueError:
            continue
        kind: GidType = "ib"
        if link_layer == "ethernet":
            # In a container, the slots of other namespaces have an address but no readable type.
            type_text = read(f"{port_folder}/gid_attrs/types/{index}")
            if type_text is None and (port_folder / "gid_attrs").is_dir():
                continue
            kind = "roce_v2" if type_text == "RoCE v2" else "roce_v1"
        if address not in _UNUSED_GIDS:
            gids.append(
                Gid(index=index, address=address, type=kind, netdev=read(f"{port_folder}/gid_attrs/ndevs/{index}"))
            )
    return gids


def _read_link_layer(port_folder: Path) -> str:
    return (read(port_folder / "link_layer") or "unknown").lower()


def read_gid_tables(folder: Path) -> dict[int, list[Gid]]:
    ports = {
        number: folder / f"ports/{number}" for number in _numbers_in(folder / "ports") if number <= MAX_PORT_NUMBER
    }
    return {number: _read_gids(port, _read_link_layer(port)) for number, port in ports.items()}


def _read_pkeys(port_folder: Path) -> list[int]:
    table = [read_number(f"{port_folder}/pkeys/{index}") or 0 for index in _numbers_in(port_folder / "pkeys")]
    while table and not partition_of(table[-1]):
        table.pop()
    return table


def read_ports(folder: Path) -> list[Port]:
    ports = []
    for number, state in read_port_states(folder).items():
        port_folder = folder / f"ports/{number}"
        link_layer = _read_link_layer(port_folder)
        gids = _read_gids(port_folder, link_layer)
        # An IPoIB interface has no GID of its own. It hangs off the same PCI function, and names its port.
        own_netdevs = [
            name
            for name in names_in(folder / "device/net")
            if read_number(folder / "device/net" / name / "dev_port") == number - 1
        ]
        ports.append(
            Port(
                number=number,
                state=state,
                link_layer=link_layer,
                rate_gbps=read_rate_gbps(port_folder),
                lid=read_number(port_folder / "lid") or 0,
                netdevs=sorted({*own_netdevs, *(gid.netdev for gid in gids if gid.netdev)}),
                gids=gids,
                physical_state=read_number(port_folder / "phys_state"),
                sm_lid=read_number(port_folder / "sm_lid") or 0,
                gid_slots=len(names_in(port_folder / "gids")),
                # sysfs shows only this namespace's interfaces, and leaves their folder.
                lent=link_layer == "ethernet"
                and (folder / "device/net").is_dir()
                and not names_in(folder / "device/net"),
                pkeys=[] if link_layer == "ethernet" else _read_pkeys(port_folder),
            )
        )
    return ports


def read_netdev_mtu(root: Path, netdev: str) -> int | None:
    return read_number(root / "class/net" / netdev / "mtu")


def read_netdev_indexes(root: Path, folder: Path, ports: list[Port]) -> frozenset[int]:
    """Of the device's network interfaces. With no address, Soft-RoCE names its own only as `parent`."""
    names = {read(folder / "parent"), *(netdev for port in ports for netdev in port.netdevs)}
    return frozenset(filter(None, (read_number(root / "class/net" / name / "ifindex") for name in names if name)))


def read_beneath(root: Path, indexes: Iterable[int]) -> tuple[set[int], set[str]]:
    """These network interfaces and all that they are stacked on, as a VLAN is, and the RDMA devices of those."""
    found, devices, names = set(indexes), set(), set()
    for index in found:
        with contextlib.suppress(OSError):
            names.add(socket.if_indextoname(index))
    waiting = list(names)
    while waiting:
        folder = root / "class/net" / waiting.pop()
        found.add(read_number(folder / "ifindex") or 0)
        devices.update(names_in(folder / "device/infiniband"))
        lower = {name.removeprefix("lower_") for name in names_in(folder) if name.startswith("lower_")}
        waiting += lower - names
        names |= lower
    return found, devices


def network_namespace() -> int | None:
    """The inode that stands for this process's."""
    try:
        return Path("/proc/self/ns/net").stat().st_ino
    except OSError:
        return None


def has_exclusive_namespaces(root: Path) -> bool:
    """Each RDMA device is then seen in one network namespace only."""
    return read(root / "module/ib_core/parameters/netns_mode") == "N"


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id") or ""
