"""The addresses and the main routing table of a process's network namespace, which procfs shows to anybody."""

import re
import sys
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from pathlib import Path
from typing import NamedTuple

MAX_FILE_BYTES = 1 << 20


class Network(NamedTuple):
    addresses: frozenset[IPv4Address | IPv6Address]
    routes: list[IPv4Network | IPv6Network]


def _read(pid: int, name: str) -> str:
    try:
        with Path(f"/proc/{pid}/net/{name}").open(errors="replace") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError:
        return ""  # It has ended, or has no IPv6.


def _ipv4(text: str) -> IPv4Address:
    return IPv4Address(int(text, 16).to_bytes(4, sys.byteorder))


def network_of(pid: int) -> Network | None:
    """Blocks. None if the process has ended."""
    if not (table := _read(pid, "route")) and not _read(pid, "dev"):
        return None
    ipv4 = re.findall(r"([0-9.]+)\n\s+/32 host LOCAL", _read(pid, "fib_trie"))
    ipv6 = re.findall(r"(?m)^[0-9a-f]{32}", _read(pid, "if_inet6"))
    routes = [
        ip_network((_ipv4(start), int(mask, 16).bit_count()), strict=False)
        for start, mask in re.findall(r"(?m)^\S+\s+([0-9A-F]{8})(?:\s+\S+){5}\s+([0-9A-F]{8})", table)
    ]
    routes += [
        ip_network((IPv6Address(int(start, 16)), int(length, 16)), strict=False)
        for start, length, netdev in re.findall(
            r"(?m)^([0-9a-f]{32}) ([0-9a-f]{2}) .* (\S+)$", _read(pid, "ipv6_route")
        )
        if netdev != "lo"
    ]
    return Network(frozenset([*map(IPv4Address, ipv4), *(IPv6Address(int(each, 16)) for each in ipv6)]), routes)
