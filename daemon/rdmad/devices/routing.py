"""Routes to peers, remembered until the kernel's routes change."""

import asyncio
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from rdmad.host import routes
from rdmad.policy.gids import IpAddress, Route
from rdmad.protocol.devices import plain

MAX_ROUTES_CACHED = 4096
# A route only improves placement, so a grant does not wait long for it.
PATIENCE_SECONDS = 2
MAX_LOOK_UPS_WAITING = 256


class Router:
    def __init__(self) -> None:
        self._known: OrderedDict[IpAddress, asyncio.Future[routes.Found]] = OrderedDict()
        self._pending: set[asyncio.Future[routes.Found]] = set()
        self._thread = ThreadPoolExecutor(1, "rdmad-routes")

    def forget(self) -> None:
        self._known.clear()

    async def route_to(self, peer: IpAddress) -> Route:
        peer = plain(peer)
        found = self._known.get(peer)
        if found is None:
            if len(self._pending) >= MAX_LOOK_UPS_WAITING:
                return Route(peer)
            found = self._known[peer] = asyncio.wrap_future(self._thread.submit(routes.look_up, peer))
            self._pending.add(found)
            found.add_done_callback(self._pending.discard)
            if len(self._known) > MAX_ROUTES_CACHED:
                self._known.popitem(last=False)
        if not found.done():
            await asyncio.wait([found], timeout=PATIENCE_SECONDS)
        return Route(peer, *found.result()) if found.done() else Route(peer)
