"""A link's share of work that the peer's program takes no part in: reads, writes, binds and invalidations."""

import asyncio
import errno
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from rdmad.client.adapter import close_quietly
from rdmad.client.queues import Queues
from rdmad.client.station import Station
from rdmad.policy.credits import Credits, credits_for
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.interface import Access, Block, MemoryWindow, Piece, Region

# Half of the 256 keys, so that no key of a window is ever given twice.
BINDS_BEFORE_RETIRING = 128
MAX_SPARE_WINDOWS = 64


class SendQueue(Protocol):
    station: Station
    queues: Queues
    failure: Refusal | None
    slots: int
    posted: int
    retired: int
    signalled: int

    def fail(self, why: Refusal) -> None: ...


@dataclass(eq=False)
class Transfer:
    write: bool
    pieces: list[Piece]
    local: Block
    remote_address: int
    rkey: int
    is_wanted: Callable[[], bool]  # Asked before each chain is posted.
    next_piece: int = 0
    chains_in_flight: int = 0
    succeeded: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)  # The device touches the buffer no more.


@dataclass(eq=False)
class Ticket:
    """One bind or invalidation."""

    post: Callable[[int], None]
    on_end: Callable[[], None]
    succeeded: bool | None = None  # None until it has ended.


class OneSided:
    FIRST_WINDOW_ID = 1 << 62

    def __init__(self, link: SendQueue) -> None:
        self.credits: Credits[Ticket] = Credits(credits_for(link.queues.caps.send_wr), self._start)
        self.has_transfers = False
        self._link = link
        self._waiting: deque[Transfer] = deque()
        self._chains: deque[tuple[int, int, Transfer]] = deque()  # wr_id, length, owner
        self._slots_used = 0
        self._tickets: dict[int, Ticket] = {}
        self._ticket_ids = itertools.count(self.FIRST_WINDOW_ID)
        self._spare_windows: list[MemoryWindow] = []
        self._binds: dict[MemoryWindow, int] = {}
        self._flushed = False

    def _try(self, post: Callable[[], None]) -> None:
        try:
            if not self._link.failure:
                post()
        except OSError as error:
            self._link.fail(Refusal(Reason.PATH_FAILED, f"posting a work request failed: {error.strerror}"))

    def start_transfer(self, transfer: Transfer) -> None:
        self._waiting.append(transfer)
        self.has_transfers = True
        if self._flushed:
            self.flush()
        self._try(self._post_chains)

    def _post_chains(self) -> None:
        link = self._link
        # Transfers take at most half of the queue and are served first, so neither they nor messages starve.
        share = max(1, link.slots // 2)
        while self._waiting:
            transfer = self._waiting[0]
            if not transfer.is_wanted():
                self._waiting.popleft()
                self._end_if_idle(transfer)
                continue
            # Two chains at least, so that the device has one to work on while the next is posted.
            room = min(max(1, share // 2), share - self._slots_used, link.slots - link.posted + link.retired)
            if room <= 0:
                return
            chain = transfer.pieces[transfer.next_piece : transfer.next_piece + room]
            transfer.next_piece += len(chain)
            transfer.chains_in_flight += 1
            self._slots_used += len(chain)
            link.posted = link.signalled = link.posted + len(chain)
            self._chains.append((link.posted, len(chain), transfer))
            self._waiting.popleft()
            if transfer.next_piece < len(transfer.pieces):
                self._waiting.append(transfer)  # In turn, so that a small one need not wait for a large one.
            link.queues.qp.post_transfers(
                transfer.write, chain, transfer.local, transfer.remote_address, transfer.rkey, link.posted
            )

    def _end_if_idle(self, transfer: Transfer) -> None:
        all_posted = transfer.next_piece == len(transfer.pieces)
        if not transfer.chains_in_flight and (all_posted or not transfer.is_wanted()):
            transfer.succeeded = all_posted
            transfer.ended.set()

    def withdraw(self, transfer: Transfer) -> None:
        """Its `is_wanted` has turned false."""
        if not self._link.failure:
            self._end_if_idle(transfer)

    def on_retired(self) -> None:
        while self._chains and self._chains[0][0] <= self._link.retired:
            _, length, transfer = self._chains.popleft()
            self._slots_used -= length
            transfer.chains_in_flight -= 1
            self._end_if_idle(transfer)
        self._try(self._post_chains)
        self.has_transfers = bool(self._chains or self._waiting)

    async def take_window(self) -> MemoryWindow:
        if self._spare_windows:
            return self._spare_windows.pop()
        link = self._link

        def job() -> MemoryWindow:
            if link.failure:
                raise OSError(errno.ENODEV, "the link has failed")
            window = link.station.adapter.context().create_window()
            link.queues.windows.add(window)
            return window

        return await link.station.adapter.run(job)

    def return_window(self, window: MemoryWindow) -> None:
        """It must not be bound."""
        if self._binds.get(window, 0) < BINDS_BEFORE_RETIRING and len(self._spare_windows) < MAX_SPARE_WINDOWS:
            self._spare_windows.append(window)
            return
        self._binds.pop(window, None)
        windows = self._link.queues.windows

        def job() -> None:
            windows.discard(window)
            close_quietly(window)

        self._link.station.adapter.submit(job)

    def bind(
        self,
        window: MemoryWindow,
        region: Region,
        address: int,
        length: int,
        access: Access,
        on_end: Callable[[], None],
    ) -> Ticket:
        self._binds[window] = self._binds.get(window, 0) + 1
        return self._ask(
            Ticket(partial(self._link.queues.qp.post_bind, window, region, address, length, access), on_end)
        )

    def invalidate(self, window: MemoryWindow, on_end: Callable[[], None]) -> Ticket:
        return self._ask(Ticket(partial(self._link.queues.qp.post_invalidate, window), on_end))

    def _ask(self, ticket: Ticket) -> Ticket:
        self.credits.ask(ticket)
        if self._flushed:
            self.flush()
        return ticket

    def _start(self, ticket: Ticket) -> None:
        wr_id = next(self._ticket_ids)
        self._tickets[wr_id] = ticket
        self._try(partial(ticket.post, wr_id))

    def on_window_completion(self, wr_id: int, *, succeeded: bool = True) -> None:
        ticket = self._tickets.pop(wr_id)
        ticket.succeeded = succeeded
        self.credits.complete(ticket)
        ticket.on_end()

    def flush(self) -> None:
        """The QP and its windows are destroyed, so all that was in flight or waiting has failed."""
        self._flushed = True
        for transfer in (*self._waiting, *(chain[2] for chain in self._chains)):
            transfer.ended.set()
        self._waiting.clear()
        self._chains.clear()
        while self._tickets:
            self.on_window_completion(next(iter(self._tickets)), succeeded=False)
