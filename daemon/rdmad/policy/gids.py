"""The choice of GID, by its properties and never by its slot."""

from collections.abc import Sequence
from functools import partial
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from rdmad.protocol.devices import Gid, Port, plain

IpAddress = IPv4Address | IPv6Address


class Route(NamedTuple):
    """How this host reaches a peer. Only `peer` is sure to be known."""

    peer: IpAddress
    netdev: str | None = None
    source: IpAddress | None = None


def is_routable(gid: Gid) -> bool:
    return gid.type == "roce_v2" and not gid.is_link_local


def choose_gid(gids: Sequence[Gid], route: Route | None) -> Gid:
    return gids[0] if len(gids) == 1 else min(gids, key=partial(_rank, route))


def _rank(route: Route | None, gid: Gid) -> tuple[bool, bool, bool, bool, bool, int]:
    address = gid.plain_address
    return (
        gid.type == "roce_v1",  # It never crosses a router.
        gid.is_link_local,
        not (route and address == route.source),
        address.version != (plain(route.peer).version if route else 4),
        not (route and gid.netdev and gid.netdev == route.netdev),
        gid.index,
    )


def owns_route(port: Port, route: Route) -> bool:
    return route.netdev in port.netdevs or any(gid.plain_address == route.source for gid in port.gids)
