"""Which port a connection should try first."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from rdmad.devices.device import Device
from rdmad.policy.gids import Route, owns_route
from rdmad.protocol.devices import Port


@dataclass(slots=True)
class Hints:
    """Connections may share one, so it is replaced and never changed."""

    route: Route | None = None
    numa_node: int | None = None
    registered_on: Device | None = None  # A connection's blocks cost no registration where they were before.
    avoid: Collection[str] = ()


def best_port(candidates: list[tuple[Device, Port]], hints: Hints) -> tuple[Device, Port]:
    return candidates[0] if len(candidates) == 1 else min(candidates, key=partial(_rank, hints))


def _rank(hints: Hints, candidate: tuple[Device, Port]) -> tuple[bool, bool, bool, bool, int, str, int]:
    device, port = candidate
    return (
        bool(hints.avoid) and f"{device.name}/{port.number}" in hints.avoid,
        not (hints.route and owns_route(port, hints.route)),
        device is not hints.registered_on,
        hints.numa_node is None or device.numa_node != hints.numa_node,
        device.account.qps,
        device.name,
        port.number,
    )
