"""What a process has under one daemon, for all of its event loops. To the daemon, that is one client."""

import os
import secrets
import threading
from concurrent.futures import Future
from typing import Literal, NamedTuple

from rdmad.client.rdma.adapter import Adapter, MappedSlab
from rdmad.protocol.devices import Device
from rdmad.runtime import forks

# A restarted daemon may give another, and the loops may receive theirs in any order.
MAX_LIFELINES = 4


class Booked(NamedTuple):
    """Something that the daemon may have in its books."""

    freed_by: Literal["Close", "Unpin"]
    id: str


class Holdings:
    def __init__(self) -> None:
        self.client_id = secrets.token_hex(8)
        self.slabs: dict[str, MappedSlab] = {}
        self.pins: dict[str, tuple[Adapter, int]] = {}  # Registrations of the program's own memory, with their sizes.
        self.booked: set[Booked] = set()
        self.owed: set[Booked] = set()  # Let go of, but the daemon has yet to hear so.
        self._adapters: dict[str, tuple[Adapter, set[object]]] = {}  # Each with its users, by device id.
        self._closings: set[Future[None]] = set()
        self._lifelines: dict[int, int] = {}  # by inode
        self._sessions: set[object] = set()
        self._lock = threading.Lock()

    def join(self, session: object) -> None:
        with self._lock:
            self._sessions.add(session)

    def leave(self, session: object) -> None:
        """With the last one the client ends, and the daemon frees whatever it has not been told of."""
        with self._lock:
            self._sessions.discard(session)
            if self._sessions:
                return
            self.client_id = secrets.token_hex(8)
            self.booked.clear()
            for slab_id in list(self.slabs):
                self.release_slab(slab_id)
            lifelines, self._lifelines = list(self._lifelines.values()), {}
            _close_after(list(self._closings), lifelines)

    def keep_lifeline(self, descriptor: int) -> None:
        with self._lock:
            inode = os.fstat(descriptor).st_ino
            if inode in self._lifelines:
                forks.close(self._lifelines.pop(inode))
            elif len(self._lifelines) >= MAX_LIFELINES:
                forks.close(self._lifelines.pop(next(iter(self._lifelines))))
            self._lifelines[inode] = descriptor

    def adapter_for(self, device: Device, user: object) -> Adapter:
        with self._lock:
            if device.id not in self._adapters:
                self._adapters[device.id] = Adapter(device), set()
            adapter, users = self._adapters[device.id]
            users.add(user)
            return adapter

    def leave_adapter(self, adapter: Adapter, user: object) -> Future[None] | None:
        """Its last user closes it."""
        with self._lock:
            _, users = self._adapters[adapter.device.id]
            users.discard(user)
            if users:
                return None
            del self._adapters[adapter.device.id]
            self._closings.add(closing := adapter.close())
        closing.add_done_callback(self._closings.discard)
        return closing

    def release_slab(self, slab_id: str) -> None:
        if slab := self.slabs.pop(slab_id, None):
            slab.let_go(self)


def _close_after(closings: list[Future[None]], lifelines: list[int]) -> None:
    """Blocks must not be given out again while a QP lies over them."""
    if closings:
        closings.pop().add_done_callback(lambda _: _close_after(closings, lifelines))
    else:
        for descriptor in lifelines:
            forks.close(descriptor)


by_daemon: dict[tuple[str, ...], Holdings] = {}
# A child is another holder, and has none of its parent's threads.
os.register_at_fork(after_in_child=by_daemon.clear)
