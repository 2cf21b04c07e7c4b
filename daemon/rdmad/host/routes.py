"""Asks the kernel how it reaches an address. It may wait for the kernel's locks, so this runs in a thread."""

import asyncio
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from pyroute2 import AsyncIPRoute
from pyroute2.netlink.exceptions import NetlinkError

ANSWER_SECONDS = 5

Found = tuple[str | None, IPv4Address | IPv6Address | None]


async def _look_up(peer: str) -> Found:
    async with asyncio.timeout(ANSWER_SECONDS), AsyncIPRoute() as routing:
        route, *_ = await routing.route("get", dst=peer)
    interface, source = route.get("RTA_OIF"), route.get("RTA_PREFSRC")
    return (socket.if_indextoname(interface) if interface else None), (ip_address(source) if source else None)


def look_up(peer: IPv4Address | IPv6Address) -> Found:
    """The outgoing interface and the source address. No packet is sent."""
    try:
        return asyncio.run(_look_up(str(peer).partition("%")[0]))
    except (NetlinkError, OSError):
        return None, None
