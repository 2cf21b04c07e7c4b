"""Asks the kernel how it reaches an address. It may wait for the kernel's locks, so this runs in a thread."""

import asyncio
import errno
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from pyroute2 import AsyncIPRoute
from pyroute2.netlink.exceptions import NetlinkError

ANSWER_SECONDS = 5
_FIB_MATCH = 0x2000  # Without it, the kernel takes a peer that it has no route to as being on the link.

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


async def _match(peer: str, source: str, netdev: str) -> None:
    async with asyncio.timeout(ANSWER_SECONDS), AsyncIPRoute() as routing:
        await routing.route("get", dst=peer, src=source, oif=socket.if_nametoindex(netdev), flags=_FIB_MATCH)


def has_route(peer: IPv4Address | IPv6Address, source: IPv4Address | IPv6Address, netdev: str) -> bool | None:
    """From that address on that interface, by whichever table the rules choose. None if the kernel did not say."""
    try:
        asyncio.run(_match(str(peer), str(source), netdev))
    except NetlinkError as error:
        return False if error.code in (errno.ENETUNREACH, errno.EHOSTUNREACH) else None
    except OSError:
        return None
    return True
