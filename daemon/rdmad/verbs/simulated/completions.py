"""Simulated completion queues and channels."""

import errno
import os
import select
import threading
from collections import deque
from collections.abc import Callable

from rdmad.runtime import forks
from rdmad.verbs import interface
from rdmad.verbs.interface import POLL_BATCH, Completion
from rdmad.verbs.simulated.locking import locked

MAX_SOCKETS_PER_EVENT = 64


class CompletionChannel(interface.CompletionChannel):
    """An epoll set of its QPs' sockets, so that one descriptor wakes the process for all of them."""

    def __init__(self, lock: "threading.RLock") -> None:
        self.lock = lock
        with forks.postponed():
            self._epoll = select.epoll()
            try:
                self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            except OSError:
                self._epoll.close()
                raise
            forks.guard(self._epoll.fileno(), self._bell)
        self._handlers: dict[int, Callable[[], object]] = {}
        self._fired: list[interface.CompletionQueue] = []
        self._taking = False
        self.watch(self._bell, lambda: os.eventfd_read(self._bell))

    def fileno(self) -> int:
        return self._epoll.fileno()

    def watch(self, descriptor: int, handler: Callable[[], object], *, writing: bool = False) -> None:
        change = self._epoll.modify if descriptor in self._handlers else self._epoll.register
        change(descriptor, select.EPOLLIN | (select.EPOLLOUT if writing else 0))
        self._handlers[descriptor] = handler

    def forget(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def fire(self, queue: interface.CompletionQueue) -> None:
        if not self._fired and not self._taking:
            os.eventfd_write(self._bell, 1)
        self._fired.append(queue)

    @locked
    def take_events(self) -> list[interface.CompletionQueue]:
        self._taking = True
        for descriptor, _ in self._epoll.poll(0, MAX_SOCKETS_PER_EVENT):
            if handler := self._handlers.get(descriptor):
                handler()
        fired, self._fired, self._taking = self._fired, [], False
        return fired

    @locked
    def close(self) -> None:
        if not self._epoll.closed:
            with forks.postponed():
                forks.unguard(self._epoll.fileno())
                self._epoll.close()
            forks.close(self._bell)


class CompletionQueue(interface.CompletionQueue):
    def __init__(self, lock: "threading.RLock", entries: int, channel: CompletionChannel | None) -> None:
        self.lock = lock
        self.channel = channel
        self.users = 0
        self._capacity = entries
        self._entries: deque[tuple[Completion, Callable[[], None]]] = deque()
        self._armed = False

    def add(self, completion: Completion, free_slots: Callable[[], None]) -> None:
        """As on an adapter, a queue's slots come free only when their completion is polled."""
        self._entries.append((completion, free_slots))
        if self._armed and self.channel:
            self._armed = False
            self.channel.fire(self)

    @locked
    def arm(self) -> None:
        self._armed = True

    @locked
    def poll(self) -> list[Completion]:
        if len(self._entries) > self._capacity:
            raise OSError(errno.EOVERFLOW, "the completion queue overran")
        batch = []
        for _ in range(min(POLL_BATCH, len(self._entries))):
            completion, free_slots = self._entries.popleft()
            free_slots()
            batch.append(completion)
        return batch

    @locked
    def close(self) -> None:
        if self.users:
            raise OSError(errno.EBUSY, "a QP still uses the completion queue")
        self._entries.clear()
