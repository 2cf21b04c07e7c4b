"""Looks at the way to a failed connection's peer: the port, the GIDs and the routes, as the job itself has them."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from weakref import WeakValueDictionary

from rdmad.devices.pool import DevicePool
from rdmad.devices.real import RealDevice
from rdmad.diagnosis.causes.cause import Way
from rdmad.host import cgroups, networks, routes, sysfs
from rdmad.policy.gids import IpAddress, Route, owns_route
from rdmad.protocol.devices import Gid, Port, plain
from rdmad.protocol.identity import job_of
from rdmad.protocol.traces import QpPath, Trace
from rdmad.runtime.fair_table import FairTable

LOOK_SECONDS = 2
FRESH_SECONDS = 1  # The ranks of a job fail in the same way at once.
MAX_WAYS_KEPT = 256
MAX_THREADS = 8


def _in_own_namespace(way: Way, gid: Gid | None, peer: IpAddress | None) -> Way:
    way = way._replace(sees_all_gids=True, knows_all_routes=True)
    if not peer or peer.is_link_local or (way.port and way.port.link_layer != "ethernet"):
        return way
    route = Route(peer, *routes.look_up(peer))
    if not way.port:
        return way._replace(route=route, has_route=bool(route.netdev))
    is_asked = gid and gid.netdev and gid.plain_address.version == peer.version and route.netdev != "lo"
    has_route = routes.has_route(peer, gid.plain_address, gid.netdev or "") if gid and is_asked else None
    return way._replace(route=route, has_route=has_route)


def _in_other_namespace(way: Way, trace: Trace, peer: IpAddress | None) -> Way:
    """The process may have ended, but a pod's first container stays."""
    job = job_of(tuple(trace.vouched_cgroups))
    network = networks.network_of(trace.pid or 0) or (
        networks.network_of(cgroups.a_process_in(cgroups.ROOT, job.cgroup) or 0) if job else None
    )
    if not (network and way.port and way.port.link_layer == "ethernet"):
        return way
    own = [gid for gid in way.port.gids if gid.plain_address in network.addresses]
    return way._replace(
        port=way.port.model_copy(update={"gids": own}),
        foreign_gids=frozenset(gid.index for gid in way.port.gids if gid not in own),
        has_route=any(peer in each for each in network.routes) if peer and own else None,
    )


class Ways:
    def __init__(self, devices: DevicePool) -> None:
        self._devices = devices
        self._namespace = sysfs.network_namespace()
        self._threads = ThreadPoolExecutor(MAX_THREADS, "rdmad-ways")
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()  # By user.
        self._known: FairTable[tuple[object, ...], tuple[float, Way]] = FairTable(MAX_WAYS_KEPT)

    def _look(self, way: Way, trace: Trace, path: QpPath, folder: Path | None) -> Way:
        """Blocks. The scan may not have noticed yet that the port is down."""
        if folder and way.port:
            way = way._replace(is_down=sysfs.read_state(folder / f"ports/{path.port}") != "active")
        peer = path.peer_gid and plain(path.peer_gid)
        if trace.network_namespace not in (None, self._namespace):
            return _in_other_namespace(way, trace, peer)
        gids = way.port.gids if way.port else []
        return _in_own_namespace(way, next((each for each in gids if each.index == path.gid_index), None), peer)

    def _better_port(self, route: Route | None, used: Port | None) -> str | None:
        if not (route and used) or owns_route(used, route):
            return None
        ports = (each for device in self._devices.by_id.values() for each in device.open_ports.values())
        return next((f"{device.name}/{port.number}" for device, port in ports if owns_route(port, route)), None)

    async def way_of(self, trace: Trace, seconds: float) -> Way:
        """If the host is slow to answer, it has only what was known already."""
        if not (trace.has_failed and (path := trace.path)):
            return Way()
        device = self._devices.named(trace.device or "")
        port = device.ports.get(path.port or 0) if device else None
        way = Way(port, is_down=bool(port and port.state != "active"))
        folder = device.folder if isinstance(device, RealDevice) else None
        if device and not folder:
            return way._replace(sees_all_gids=True)
        if seconds <= 0:
            return way
        key = trace.uid, trace.network_namespace, trace.device, path, trace.status, way.is_down
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, LOOK_SECONDS)), self._turns.setdefault(trace.uid, asyncio.Lock()):
                if (known := self._known.get(key)) and time.monotonic() < known[0] + FRESH_SECONDS:
                    return known[1]
                way = await asyncio.wrap_future(self._threads.submit(self._look, way, trace, path, folder))
                way = way._replace(better_port=self._better_port(way.route, port))
                self._known.put(trace.uid, key, (time.monotonic(), way))
        return way
