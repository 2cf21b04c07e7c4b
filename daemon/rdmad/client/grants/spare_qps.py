"""Keeps a few QPs ready while an event loop is making connections, so that the next need not wait for one."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial

from rdmad.client.grants.bookkeeping import Bookkeeping
from rdmad.client.grants.calls import Calls
from rdmad.client.grants.devices import OpenDevices
from rdmad.client.grants.holdings import Booked, Holdings
from rdmad.client.rdma.path import RdmaPath
from rdmad.client.waiting import Signal, finished, spawn
from rdmad.protocol.connections import Grant, Request
from rdmad.protocol.errors import Problem
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.runtime.daemon_socket import NoDaemon

# A program that makes a connection or two gets none.
MIN_SETUPS = 3
# So that the connection that took one is up before the next is made.
REFILL_AFTER_SECONDS = 0.25
IDLE_SECONDS = 5

_UNWANTED = Refusal(Reason.PEER_DECLINED, "the spare QP is not needed")


class SpareQps:
    """All are for one kind of request: that of the latest setup."""

    def __init__(self, holdings: Holdings, calls: Calls, bookkeeping: Bookkeeping, devices: OpenDevices) -> None:
        self._holdings, self._calls, self._bookkeeping, self._devices = holdings, calls, bookkeeping, devices
        self._paths: dict[str, RdmaPath] = {}  # By grant, the oldest first. The last may be in the making.
        self._request: Request | None = None
        self._opening: Mapping[str, object] = {}
        self._setups = 0  # In a row, of that kind.
        self._has_news = False
        self._changed = Signal()
        self._keeping: asyncio.Task[None] | None = None

    def take(self, request: Request) -> RdmaPath | None:
        """The caller must then have the daemon make it a connection, or close it."""
        oldest = next(iter(self._paths.values()), None)
        if not (oldest and oldest.is_built and request == self._request) or oldest.adapter.setups.is_stuck():
            return None
        return self._paths.pop(oldest.grant.id)

    def note_setup(self, request: Request, opening: Mapping[str, object]) -> None:
        """A new connection has its QP, and these were the parameters of its `Open`."""
        if request != self._request:
            self.drop_all()
            self._request, self._setups = request, 0
        self._opening = opening
        self._setups += 1
        self._has_news = True
        self._changed.notify()
        self._keeping = self._keeping or spawn(self._keep())

    async def _keep(self) -> None:
        try:
            while await self._changed.until(lambda: self._has_news, IDLE_SECONDS):
                await asyncio.sleep(REFILL_AFTER_SECONDS)
                self._has_news = False
                if self._request and self._setups >= MIN_SETUPS and not self._calls.is_silent():
                    with contextlib.suppress(NoDaemon, Problem, OSError):
                        await self._refill(self._request)
        finally:
            self._keeping, self._setups = None, 0
            self.drop_all()

    async def _refill(self, request: Request) -> None:
        reply = await self._calls.call("OpenSpareQps", self._opening)
        unmade = [Grant.model_validate(each) for each in reply["items"]]
        self._holdings.booked.update(Booked("Close", each.id) for each in unmade)
        try:
            # One at a time, so that a connection's own setup waits behind one at most.
            while unmade:
                path = await self._devices.start_path(unmade[0], request)
                self._paths[grant_id := unmade.pop(0).id] = path
                path.on_failure = partial(self._drop, grant_id)
                if request == self._request:
                    await finished(path.building, path.adapter.setups.is_stuck)
                if not path.is_built or request != self._request:
                    self._drop(grant_id)
                    return
        finally:
            for each in unmade:
                self._bookkeeping.release(Booked("Close", each.id))

    def _drop(self, grant_id: str, why: Refusal = _UNWANTED) -> None:
        if path := self._paths.pop(grant_id, None):
            path.fail(why)
            self._bookkeeping.release(Booked("Close", grant_id))

    def drop_all(self) -> None:
        for grant_id in list(self._paths):
            self._drop(grant_id)

    def stop(self) -> None:
        if self._keeping:
            self._keeping.cancel()
        self.drop_all()
