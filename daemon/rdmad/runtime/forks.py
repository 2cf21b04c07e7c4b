"""Keeps a forked child from holding or harming anything of its parent's.

In the child, each guarded descriptor is replaced with a dead socket. It is not closed, because the objects that own
its number are still there, and would later close whatever had taken that number.
"""

import asyncio
import contextlib
import os
import select
import selectors
import socket
import threading
from weakref import WeakSet

from rdmad.protocol.errors import ConnectionLost

# A fork waits this long for a thread that is making a descriptor. Only a device that hangs takes longer.
FORK_WAIT_SECONDS = 2

_INHERITED = "this belongs to the parent process; after a fork, connect, listen or register anew"

generation = 0  # One more in a child than in its parent.

# By descriptor, and not as objects: one that another thread is closing has forgotten a number that is still open.
_sockets: dict[int, os.stat_result] = {}
_descriptors: set[int] = set()
_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
_counting = threading.RLock()
_quiet = threading.Condition(_counting)
_postponements = _forks_waiting = 0


class Inherited(ConnectionLost):
    def __init__(self, detail: str = _INHERITED) -> None:  # Unpickling passes it, as when a worker of a pool fails.
        super().__init__(detail)


class OfOneProcess:
    """An object that only the process that made it may use."""

    def __init__(self) -> None:
        self.generation = generation

    @property
    def is_inherited(self) -> bool:
        return self.generation != generation

    def require_own(self) -> None:
        if self.generation != generation:
            raise Inherited


class postponed:
    """No other thread forks meanwhile, so no child gets a descriptor that is open but not guarded."""

    def __enter__(self) -> None:
        global _postponements
        with _counting:
            _postponements += 1

    def __exit__(self, *details: object) -> None:
        global _postponements
        with _counting:
            _postponements -= 1
            if _forks_waiting:
                _quiet.notify_all()


def guard_socket(sock: socket.socket) -> socket.socket:
    """Until it is closed."""
    _sockets[sock.fileno()] = os.fstat(sock.fileno())
    return sock


def new_socket(family: int) -> socket.socket:
    """A guarded stream socket that does not block."""
    with postponed():
        return guard_socket(socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))


def guard(*descriptors: int) -> None:
    _descriptors.update(descriptors)


def unguard(*descriptors: int) -> None:
    _descriptors.difference_update(descriptors)


def close(descriptor: int) -> None:
    with postponed():
        unguard(descriptor)
        os.close(descriptor)


def guard_loop(loop: asyncio.AbstractEventLoop) -> asyncio.AbstractEventLoop:
    _loops.add(loop)
    return loop


def guard_running_loop() -> None:
    guard_loop(asyncio.get_running_loop())


def _part_from(loop: asyncio.AbstractEventLoop, guarded: set[int]) -> None:
    """An epoll set is shared across a fork. A child that closed its copy of the loop would leave the parent's deaf."""
    selector = getattr(loop, "_selector", None)
    if not isinstance(selector, selectors.EpollSelector):
        return
    with select.epoll() as fresh:
        os.dup2(fresh.fileno(), selector.fileno(), inheritable=False)
    for name, end in zip(("_ssock", "_csock"), socket.socketpair(), strict=True):  # How threads wake the loop.
        with end:
            end.setblocking(False)
            os.dup2(end.fileno(), getattr(loop, name).fileno(), inheritable=False)
    for key in list(selector.get_map().values()):
        selector.unregister(key.fd)
        if key.fd not in guarded:
            with contextlib.suppress(OSError):
                selector.register(key.fd, key.events, key.data)


def _before_fork() -> None:
    global _forks_waiting
    _quiet.acquire()
    _forks_waiting += 1
    _quiet.wait_for(lambda: not _postponements, FORK_WAIT_SECONDS)
    _forks_waiting -= 1


def _is_still_ours(descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), _sockets[descriptor])
    except OSError:
        return False


def _in_child() -> None:
    global generation, _counting, _quiet, _postponements, _forks_waiting
    generation, _counting, _postponements, _forks_waiting = generation + 1, threading.RLock(), 0, 0
    _quiet = threading.Condition(_counting)
    guarded, loops = {*_descriptors, *filter(_is_still_ours, _sockets)}, list(_loops)
    for registry in (_descriptors, _sockets, _loops):
        registry.clear()
    if guarded:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as dead:
            for descriptor in guarded:
                os.dup2(dead.fileno(), descriptor, inheritable=False)
    for loop in loops:
        _part_from(loop, guarded)


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _quiet.release(), after_in_child=_in_child)
