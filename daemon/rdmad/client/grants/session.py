"""One event loop's dealings with one daemon. It lives while a connection or a registration needs it."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from typing import Protocol

from rdmad.client.grants import holdings
from rdmad.client.grants.bookkeeping import Bookkeeping
from rdmad.client.grants.calls import Calls
from rdmad.client.grants.devices import OpenDevices
from rdmad.client.grants.events import Events
from rdmad.client.grants.namespace import Namespace
from rdmad.client.grants.spare_qps import SpareQps
from rdmad.client.waiting import Signal, spawn
from rdmad.runtime.daemon_socket import ANSWER_SECONDS

# Devices and spare slabs are kept this long after the last connection, in case another follows.
IDLE_SECONDS = 10
LAST_RELEASES_SECONDS = 2


class User(Protocol):
    def on_chance(self) -> None:
        """Something changed that may let a connection have RDMA."""

    @property
    def is_at_rest(self) -> bool:
        """It has done all that it will do about the changes so far."""


class _PassingUser:
    is_at_rest = True

    def on_chance(self) -> None:
        pass


class Session:
    def __init__(self, paths: tuple[str, ...]) -> None:
        self.paths = paths
        self.users: set[User] = set()
        self.holdings = holdings.by_daemon.setdefault(paths, holdings.Holdings())
        self.holdings.join(self)
        self.calls: Calls = Calls(paths, self.holdings, lambda: self.events.subscribe_anew())
        self.bookkeeping = Bookkeeping(self.holdings, self.calls)
        self.devices = OpenDevices(self.holdings, self.calls, self.bookkeeping)
        self.spare_qps = SpareQps(self.holdings, self.calls, self.bookkeeping, self.devices)
        self.events = Events(
            paths, self.holdings, self.calls, self.bookkeeping, self.devices, self.spare_qps, self._on_chance
        )
        self.namespace = Namespace()
        self._users_changed = Signal()
        self.loop = asyncio.get_running_loop()
        self._key = (self.loop, paths)
        # A task that is cancelled before its first step runs none of its own cleaning up.
        spawn(self._live()).add_done_callback(lambda _: self._leave_holdings())

    @classmethod
    def current(cls, paths: tuple[str, ...]) -> "Session":
        key = (asyncio.get_running_loop(), paths)
        if key not in sessions:
            sessions[key] = cls(paths)
        return sessions[key]

    def enter(self, user: User) -> None:
        self.users.add(user)
        self._users_changed.notify()

    def leave(self, user: User) -> None:
        self.users.discard(user)
        self._users_changed.notify()

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        self.enter(user := _PassingUser())
        try:
            yield
        finally:
            self.leave(user)

    def _on_chance(self) -> None:
        for user in list(self.users):
            user.on_chance()

    def _has_holdings(self) -> bool:
        adapters = self.devices.adapters()
        return bool(self.holdings.owed) or any(each in adapters for each, _ in self.holdings.pins.copy().values())

    async def _live(self) -> None:
        listening = spawn(self.events.listen())
        try:
            while await self._users_changed.until(lambda: self.users, IDLE_SECONDS) or self._has_holdings():
                await self._users_changed.until(lambda: not self.users)
        finally:
            self.calls.require_own()
            self._retire()
            listening.cancel()
            # When the loop shuts down, the connections are being cancelled too, and still need the daemon.
            await self._users_changed.until(lambda: not self.users, ANSWER_SECONDS)
            self.spare_qps.stop()
            for device_id in list(self.devices.pollers):
                self.devices.close(device_id)
            await asyncio.wait([listening])
            await self.bookkeeping.close(LAST_RELEASES_SECONDS)

    def _retire(self) -> None:
        if sessions.get(self._key) is self:
            del sessions[self._key]

    def _leave_holdings(self) -> None:
        if not self.calls.is_inherited:
            self._retire()
            self.calls.close()
            self.holdings.leave(self)


sessions: dict[tuple[asyncio.AbstractEventLoop, tuple[str, ...]], Session] = {}
os.register_at_fork(after_in_child=sessions.clear)
