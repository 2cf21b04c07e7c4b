"""The caller's side: reads and writes of the peer's windows, one-sided where there is a key."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rdmad.client.aio import registration
from rdmad.client.aio.driver import Driver
from rdmad.client.aio.log import warn_once
from rdmad.client.buffers import Buffer, outgoing_bytes
from rdmad.client.core import remote
from rdmad.client.core.pieces import Checked, Piece, checked
from rdmad.client.core.remote import Announcement, Key
from rdmad.client.core.stream import OPEN
from rdmad.client.core.wire import Record, Violation
from rdmad.client.grants.pins import Pinned, pin
from rdmad.client.rdma.one_sided import Transfer
from rdmad.client.rdma.path import DESTROY_SECONDS, NOT_DESTROYED, RdmaPath
from rdmad.client.waiting import Signal
from rdmad.protocol.errors import AccessError, Refused
from rdmad.verbs.interface import Access

# The peer says how long its window is, so `read` does not allocate whatever it says. `read_into` has no such limit.
MAX_READ_BYTES = 2 << 30

_NO_WINDOW = "the token names no open window of this connection's peer"
_REFUSALS = {remote.OUT_OF_RANGE: "the range is outside the window", remote.READ_ONLY: "the window is read-only"}
_NOTHING = memoryview(b"")


@dataclass(slots=True)
class _Request:
    result: bytes | None = None
    abandoned: bool = False


class Transfers:
    def __init__(self, driver: Driver) -> None:
        self.one_sided_bytes = self.streamed_bytes = self.registrations_refused = 0
        self._driver = driver
        self._stream = driver.stream
        self._windows: dict[bytes, Announcement] = {}
        self._further_keys = 0
        self._requests: deque[_Request] = deque()
        self._request_turn = asyncio.Lock()
        self._answered = Signal()
        self._prompted_to = 0
        driver.on_path_change.append(self._answered.notify)
        driver.on_record |= {
            Record.WINDOW: self._on_window,
            Record.REVOKED: self._on_revoked,
            Record.RESULT: self._on_result,
        }

    def _on_window(self, body: bytes) -> None:
        token, window = remote.unpack_announcement(body)
        self._on_revoked(token)
        if self._further_keys + len(window.keys) - 1 > remote.MAX_FURTHER_KEYS:
            window = window._replace(epoch=0, keys=window.keys[:1])
        self._further_keys += len(window.keys) - 1
        self._windows[token] = window
        if len(self._windows) > remote.MAX_WINDOWS:
            raise Violation("it announced too many windows")

    def _on_revoked(self, token: bytes) -> None:
        if window := self._windows.pop(token, None):
            self._further_keys -= len(window.keys) - 1

    def _on_result(self, body: bytes) -> None:
        if not self._requests or not body:
            raise Violation("it answered a request that was not made")
        self._requests.popleft().result = body
        self._answered.notify()

    async def _find(self, token: bytes) -> Announcement:
        self._driver.require_open()
        if token not in self._windows and len(token) == remote.TOKEN_BYTES:
            # The token may have come another way, ahead of the announcement. An empty read is answered after that.
            await self._by_stream(False, token, _NOTHING, [])
        if token not in self._windows:
            raise AccessError(_NO_WINDOW)
        return self._windows[token]

    async def read(self, token: Buffer, offset: int, length: int | None) -> bytearray:
        window = await self._find(bytes(outgoing_bytes(token)))
        length = max(0, window.length - offset) if length is None else length
        if length < 0:
            raise ValueError("length: should not be negative")
        if not 0 <= offset <= window.length - length:
            raise AccessError(f"{length} bytes at offset {offset} are outside the window of {window.length} bytes")
        if length > MAX_READ_BYTES:
            raise ValueError(f"read allocates at most {MAX_READ_BYTES} bytes, and this is {length}; use read_into")
        data = bytearray(length)
        with memoryview(data) as view:
            await self.move(False, token, view, [(0, offset, length)])
        return data

    async def move(self, write: bool, token: Buffer, view: memoryview, pieces: Iterable[Sequence[int]]) -> None:
        name = bytes(outgoing_bytes(token))
        window = await self._find(name)
        if write and not window.writable:
            raise AccessError(_REFUSALS[remote.READ_ONLY])
        wanted = checked(pieces, len(view), window.length)
        if not wanted.size_bytes:
            return
        path = self._driver.active_path
        has_key = path and window.epoch == self._driver.core.negotiation.epoch and (write or path.can_read)
        # A cancelled write may still be in the stream, and must not land on top of a later one.
        may_overtake = not any(request.abandoned for request in self._requests)
        if path and has_key and may_overtake and await self._one_sided(path, write, name, window, view, wanted):
            self.one_sided_bytes += wanted.size_bytes
            return
        # Whatever went wrong, the owner has the last word: it does the work, or says why not.
        await self._by_stream(write, name, view, wanted.columns.rows())
        self.streamed_bytes += wanted.size_bytes

    async def _registered(
        self, path: RdmaPath, write: bool, view: memoryview, pieces: Checked, user: object
    ) -> tuple[Pinned, int, range]:
        """With the view's offset in it, and the part of the view that it covers."""
        session = self._driver.errands.session
        # A registered buffer that this device cannot take whole may still fit in part.
        with contextlib.suppress(Refused):
            if found := await registration.borrow(session, path, view, user, writable=not write):
                return *found, range(len(view))
        # Only the part that is used: pinning is the cost, and it counts against memlock.
        start, end = pieces.local_start, pieces.local_end
        access = Access.LOCAL_READ if write else Access.LOCAL_WRITE
        return await pin(session, path.queues.domain, view[start:end], access, user), -start, range(start, end)

    async def _one_sided(
        self, path: RdmaPath, write: bool, token: bytes, window: Announcement, view: memoryview, pieces: Checked
    ) -> bool:
        user = object()
        try:
            pinned, offset, covered = await self._registered(path, write, view, pieces, user)
        except Refused as refused:
            if not path.failure:
                self.registrations_refused += 1
                warn_once(
                    "transfer",
                    refused.reason,
                    f"a read or write goes without one-sided RDMA ({refused.reason}): {refused}",
                )
            return False
        cancelled = False
        try:
            if not pinned.regions:
                return False
            parts = pinned.regions.parts(offset + covered.start, len(covered))
            ours = [Key(covered.start + part.offset, part.address, part.region.lkey) for part in parts]
            legs = deque(remote.legs(pieces.columns, ours, window.keys))
            if not write and path.adapter.profile.reads_can_end_short:
                legs[-1] = legs[-1]._replace(pieces=remote.with_one_packet_last(legs[-1].pieces))
            transfer = Transfer(write, legs, lambda: not cancelled and token in self._windows)
            path.one_sided.start_transfer(transfer)
            try:
                await transfer.changed.until(lambda: transfer.has_ended() or path.failure)
                await transfer.changed.until(transfer.has_ended, DESTROY_SECONDS)
            except asyncio.CancelledError:
                cancelled = True
                path.one_sided.end_if_idle(transfer)
                await path.outwait_cancellation(transfer.changed, transfer.has_ended)
                raise
            finally:
                if not transfer.has_ended() and not path.is_inherited:
                    self._driver.lose(NOT_DESTROYED)
            return bool(transfer.succeeded)
        finally:
            await pinned.let_go(user)

    async def _room_for_request(self) -> None:
        """For the holder of the turn."""
        await self._answered.until(lambda: len(self._requests) < remote.MAX_REQUESTS_IN_FLIGHT or self._stream.is_over)

    def _ask(self, write: bool, token: bytes, view: memoryview, batch: list[Piece]) -> _Request:
        self._requests.append(request := _Request())
        self._driver.put(Record.WRITE if write else Record.READ, remote.pack_request(write, token, view, batch))
        return request

    async def prompt_report(self, offset: int) -> None:
        """Has the peer acknowledge the stream up to here, by an empty read, which it answers at once."""
        async with self._request_turn:
            await self._room_for_request()
            if self._prompted_to < offset and self._stream.state is OPEN:
                self._prompted_to = self._stream.outbox.end
                self._ask(False, bytes(remote.TOKEN_BYTES), _NOTHING, [])

    async def _by_stream(self, write: bool, token: bytes, view: memoryview, pieces: Iterable[Piece]) -> None:
        in_flight: deque[tuple[_Request, list[Piece]]] = deque()
        try:
            for batch in remote.batches(pieces):
                async with self._request_turn:
                    await self._room_for_request()
                    self._driver.require_open()
                    in_flight.append((self._ask(write, token, view, batch), batch))
                while in_flight and in_flight[0][0].result is not None:
                    self._take_result(write, view, *in_flight.popleft())
            while in_flight:
                await self._answered.until(lambda: in_flight[0][0].result is not None or self._stream.is_over)
                self._take_result(write, view, *in_flight.popleft())
        finally:
            for request, _ in in_flight:
                request.abandoned = write

    def _take_result(self, write: bool, view: memoryview, request: _Request, batch: list[Piece]) -> None:
        """The caller's own task copies the data, so nothing touches the buffer after it is cancelled."""
        result = request.result
        if result and result[:1] != remote.DONE:
            raise AccessError(_REFUSALS.get(result[:1], _NO_WINDOW))
        if not result or len(result) != 1 + (0 if write else sum(length for _, _, length in batch)):
            self._driver.lose("the peer broke the protocol: it answered a read with the wrong length")
            self._driver.require_open()
        elif not write:
            data, start = memoryview(result), 1
            for local, _, length in batch:
                view[local : local + length] = data[start : start + length]
                start += length
