"""Holders that are processes: who they are, and when they exit."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rdmad.broker.broker import Broker
from rdmad.broker.records import Holder
from rdmad.host import linux
from rdmad.host.process import Credentials, Facts, read_facts
from rdmad.protocol.errors import Unavailable

NAME_PREFIX = "pid:"
# A limit can change under a live process, so what was read of it is trusted only this long.
FACTS_FRESH_SECONDS = 2


def holder_name(pid: int) -> str:
    return f"{NAME_PREFIX}{pid}"


@dataclass(slots=True)
class _Watched:
    holder: Holder
    pidfd: int
    fresh_until: float = 0


class Processes:
    def __init__(self, broker: Broker, raise_memlock: Callable[[int, Facts], Awaitable[bool]]) -> None:
        self._broker = broker
        self._raise_memlock = raise_memlock
        self._watched: dict[int, _Watched] = {}  # by pid

    def known(self, peer: Credentials) -> Holder | None:
        """Its holder, if what was read of the process is still fresh."""
        watched = self._watched.get(peer.pid)
        return watched.holder if watched and self._broker.books.clock() < watched.fresh_until else None

    async def holder(self, peer: Credentials, *, fresh: bool = False) -> Holder:
        if not peer.pid:
            raise Unavailable("the daemon cannot see the caller's process; run it in the host's pid namespace")
        if not fresh and (holder := self.known(peer)):
            return holder
        facts = await asyncio.to_thread(read_facts, peer.pid)
        if await self._raise_memlock(peer.pid, facts):
            facts = await asyncio.to_thread(read_facts, peer.pid)
        return self._learn(self._watched.get(peer.pid) or self._watch(peer.pid, peer.uid), facts)

    def adopt(self, pid: int, uid: int, facts: Facts) -> Holder | None:
        """A holder from before a restart. None if it has just exited."""
        try:
            return self._learn(self._watch(pid, uid), facts)
        except Unavailable:
            return None

    def _learn(self, watched: _Watched, facts: Facts) -> Holder:
        self._broker.books.learn(watched.holder, facts)
        watched.fresh_until = self._broker.books.clock() + FACTS_FRESH_SECONDS
        return watched.holder

    def _watch(self, pid: int, uid: int) -> _Watched:
        try:
            pidfd = linux.pidfd_open(pid)
        except OSError as error:
            raise Unavailable(f"the daemon cannot watch the caller's process: {error}") from error
        try:
            holder = self._broker.books.holder(holder_name(pid), pid, uid)
        except Unavailable:
            os.close(pidfd)
            raise
        watched = self._watched[pid] = _Watched(holder, pidfd)
        asyncio.get_running_loop().add_reader(pidfd, self._on_exit, pid)
        return watched

    def _unwatch(self, pid: int) -> Holder:
        watched = self._watched.pop(pid)
        asyncio.get_running_loop().remove_reader(watched.pidfd)
        os.close(watched.pidfd)
        return watched.holder

    def _on_exit(self, pid: int) -> None:
        self._broker.holder_exited(self._unwatch(pid))

    def close(self) -> None:
        for pid in list(self._watched):
            self._unwatch(pid)
