"""Holders that are processes: who they are, and when they exit."""

import asyncio
import os

from rdmad.broker.broker import Broker
from rdmad.broker.records import Holder
from rdmad.host.process import Credentials, Facts, read_facts
from rdmad.protocol.errors import Unavailable

NAME_PREFIX = "pid:"
# A limit can change under a live process, so what was read of it is trusted only this long.
FACTS_FRESH_SECONDS = 2


def holder_name(pid: int) -> str:
    return f"{NAME_PREFIX}{pid}"


class Processes:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._pidfds: dict[Holder, int] = {}
        self._read_at: dict[Holder, float] = {}

    async def holder(self, peer: Credentials, *, fresh: bool = False) -> Holder:
        books = self._broker.books
        if not peer.pid:
            raise Unavailable("the daemon cannot see the caller's process; run it in the host's pid namespace")
        holder = books.holders.get(holder_name(peer.pid))
        if holder and not fresh and books.clock() < self._read_at[holder] + FACTS_FRESH_SECONDS:
            return holder
        facts = await asyncio.to_thread(read_facts, peer.pid)
        holder = books.holders.get(holder_name(peer.pid)) or self._watch(peer)
        books.learn(holder, facts)
        self._read_at[holder] = books.clock()
        return holder

    def adopt(self, pid: int, uid: int, facts: Facts) -> Holder | None:
        """A holder from before a restart. None if it has just exited."""
        try:
            holder = self._watch(Credentials(pid, uid, 0))
        except Unavailable:
            return None
        self._broker.books.learn(holder, facts)
        self._read_at[holder] = self._broker.books.clock()
        return holder

    def _watch(self, peer: Credentials) -> Holder:
        try:
            pidfd = os.pidfd_open(peer.pid)
        except OSError as error:
            raise Unavailable(f"the daemon cannot watch the caller's process: {error}") from error
        try:
            holder = self._broker.books.holder(holder_name(peer.pid), peer.pid, peer.uid)
        except Unavailable:
            os.close(pidfd)
            raise
        self._pidfds[holder] = pidfd
        asyncio.get_running_loop().add_reader(pidfd, self._on_exit, holder)
        return holder

    def _unwatch(self, holder: Holder) -> None:
        pidfd = self._pidfds.pop(holder)
        asyncio.get_running_loop().remove_reader(pidfd)
        os.close(pidfd)
        del self._read_at[holder]

    def _on_exit(self, holder: Holder) -> None:
        self._unwatch(holder)
        self._broker.holder_exited(holder)

    def close(self) -> None:
        for holder in list(self._pidfds):
            self._unwatch(holder)
