"""Callers that are processes: who they are, and when they exit.

A socket can outlive the process that connected it, and that process can become another user's by exec. So a caller is
the user that the kernel named at the connect, and a process that is held by a pidfd from the accept on.
"""

import asyncio
import os
import resource
import select
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from rdmad.broker.broker import Broker
from rdmad.broker.records import Holder
from rdmad.broker.root_link import RootLink
from rdmad.host import linux
from rdmad.host.process import Credentials, Facts, read_facts, user_name
from rdmad.protocol.errors import Forbidden, Unavailable

NAME_PREFIX = "pid:"
# A limit can change under a live process, so what was read of it is trusted only this long.
FACTS_FRESH_SECONDS = 2
MAX_THREADS_OF_ONE_USER = 2

ResultT = TypeVar("ResultT")

_EXITED = "the process that connected this socket has exited; connect anew"
_ANOTHER_USERS = "the process that connected this socket is now another user's; connect anew"


def holder_name(pid: int) -> str:
    return f"{NAME_PREFIX}{pid}"


@dataclass(slots=True, eq=False)
class Process:
    """It is watched for as long as it has a socket or is a holder."""

    pid: int
    pidfd: int | None  # None once it has exited.
    sockets: int = 0
    holder: Holder | None = None
    fresh_until: float = 0


class Peer(NamedTuple):
    """The other end of one socket."""

    pid: int
    uid: int
    process: Process | str  # Or why it cannot be watched.

    def owns(self, holder: Holder) -> bool:
        """A socket that root connected goes on working after its process has dropped its privileges."""
        return isinstance(self.process, Process) and self.process.holder is holder and self.uid in (0, holder.uid)


def read_facts_as(uid: int, pid: int) -> Facts:
    """Blocks. With the name of this user, even if the process has since become another's."""
    facts = read_facts(pid)
    return facts if uid in (0, facts.uid) else facts._replace(user=user_name(uid))


class Processes:
    def __init__(self, broker: Broker, root: RootLink) -> None:
        self._broker, self._books = broker, broker.books
        self._root = root
        self._by_pid: dict[int, Process] = {}
        self._threads: WeakValueDictionary[int | None, asyncio.Semaphore] = WeakValueDictionary()
        self._books.max_processes = min(self._books.max_processes, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)

    def greet(self, credentials: Credentials) -> Peer:
        """For a socket that has just been accepted. `part` undoes it."""
        if not credentials.pid:
            return Peer(
                0, credentials.uid, "the daemon cannot see the caller's process; run it in the host's pid namespace"
            )
        try:
            process = self._watch(credentials.pid)
        except ProcessLookupError:
            process = Process(credentials.pid, None)
        except OSError as error:
            return Peer(credentials.pid, credentials.uid, f"the daemon cannot watch the caller's process: {error}")
        process.sockets += 1
        return Peer(credentials.pid, credentials.uid, process)

    def part(self, peer: Peer) -> None:
        if isinstance(process := peer.process, Process):
            process.sockets -= 1
            if not (process.sockets or process.holder):
                self._unwatch(process)

    async def in_thread(self, uid: int | None, job: Callable[[], ResultT]) -> ResultT:
        """For a caller's work that blocks. One user's flood leaves threads for the others."""
        async with self._threads.setdefault(uid, asyncio.Semaphore(MAX_THREADS_OF_ONE_USER)):
            return await asyncio.to_thread(job)

    async def holder(self, peer: Peer, *, fresh: bool = False) -> Holder:
        if isinstance(process := peer.process, str):
            raise Unavailable(process)
        known = process.holder
        if known and not fresh and self._books.clock() < process.fresh_until and peer.owns(known):
            return known
        facts = await self._read(peer, process)
        if await self._root.raise_memlock(peer.pid, facts):
            facts = await self._read(peer, process)
        return self._learn(process, facts)

    async def _read(self, peer: Peer, process: Process) -> Facts:
        facts = await self.in_thread(peer.uid, partial(read_facts_as, peer.uid, peer.pid))
        if self._has_exited(process):  # Then what was read may be a later process's.
            raise Forbidden(_EXITED)
        if peer.uid == 0:
            return facts if facts.uid is not None else facts._replace(uid=0, user="root")
        is_theirs = facts.uid is None or peer.uid in (facts.uid, facts.real_uid)
        # Whoever starts a setuid program must not take over what that program holds.
        if not is_theirs or (process.holder and peer.uid not in (process.holder.uid, facts.uid)):
            raise Forbidden(_ANOTHER_USERS)
        return facts._replace(uid=peer.uid)

    def adopt(self, pid: int, uid: int, facts: Facts) -> Holder | None:
        """A holder from before a restart. None if it has just exited."""
        try:
            process = self._watch(pid)
        except OSError:
            return None
        process.holder = self._books.enter_holder(holder_name(pid), pid, uid)
        return self._learn(process, facts._replace(uid=uid) if uid else facts)

    def _learn(self, process: Process, facts: Facts) -> Holder:
        holder = process.holder = process.holder or self._books.holder(holder_name(process.pid), process.pid, facts.uid)
        self._books.learn(holder, facts)
        process.fresh_until = self._books.clock() + FACTS_FRESH_SECONDS
        return holder

    def _watch(self, pid: int) -> Process:
        if not (process := self._by_pid.get(pid)) or self._has_exited(process):
            pidfd = linux.pidfd_open(pid)
            process = self._by_pid[pid] = Process(pid, pidfd)
            asyncio.get_running_loop().add_reader(pidfd, self._on_exit, process)
        return process

    def _has_exited(self, process: Process) -> bool:
        """Even if the loop has not yet heard of it."""
        if process.pidfd is not None:
            (watch := select.poll()).register(process.pidfd, select.POLLIN)
            if watch.poll(0):
                self._on_exit(process)
        return process.pidfd is None

    def _unwatch(self, process: Process) -> None:
        if process.pidfd is not None:
            asyncio.get_running_loop().remove_reader(process.pidfd)
            os.close(process.pidfd)
            process.pidfd = None
            del self._by_pid[process.pid]

    def _on_exit(self, process: Process) -> None:
        self._unwatch(process)
        holder, process.holder = process.holder, None
        if holder:
            self._broker.holder_exited(holder)

    def close(self) -> None:
        for process in list(self._by_pid.values()):
            self._unwatch(process)
