"""The caller's side: reads and writes of the peer's windows, one-sided where there is a key."""

import asyncio
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rdmad.client.buffers import Buffer, flat_bytes
from rdmad.client.link import Link
from rdmad.client.negotiation import Negotiator
from rdmad.client.one_sided import Transfer
from rdmad.client.remote import records, registration
from rdmad.client.remote.records import MAX_REQUEST_DATA_BYTES, MAX_REQUEST_PIECES, PIECE, REQUEST
from rdmad.client.waiting import Signal, wait_despite_cancellation
from rdmad.client.wire import Record, Violation
from rdmad.protocol.errors import AccessError, Refused
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.interface import Access, Piece

MAX_PIECES = 1 << 22
# The peer says how long its window is, so `read` does not allocate whatever it says. `read_into` has no such limit.
MAX_READ_BYTES = 2 << 30
# A cancelled transfer waits this long for the device to finish what is posted. Then the QP is destroyed instead.
CANCEL_SECONDS = 2

_NO_WINDOW = "the token names no open window of this connection's peer"
_REFUSALS = {records.OUT_OF_RANGE: "the range is outside the window", records.READ_ONLY: "the window is read-only"}


@dataclass(slots=True)
class _PeerWindow:
    length: int
    writable: bool
    epoch: int
    address: int
    rkey: int


@dataclass(slots=True)
class _Request:
    result: bytes | None = None
    abandoned: bool = False


def _checked(pieces: Iterable[Sequence[int]], local_bytes: int, remote_bytes: int) -> list[Piece]:
    """All are checked before any byte moves. Long ones are cut, so that a cancellation need not wait for long."""
    checked = []
    index = operator.index
    for local, remote, length in pieces.tolist() if hasattr(pieces, "tolist") else pieces:
        local, remote, length = index(local), index(remote), index(length)
        if length < 0 or not 0 <= local <= local_bytes - length:
            raise ValueError(f"{length} bytes at offset {local} are outside the buffer of {local_bytes} bytes")
        if not 0 <= remote <= remote_bytes - length:
            raise AccessError(f"{length} bytes at offset {remote} are outside the window of {remote_bytes} bytes")
        while length > MAX_REQUEST_DATA_BYTES:
            checked.append((local, remote, MAX_REQUEST_DATA_BYTES))
            local += MAX_REQUEST_DATA_BYTES
            remote += MAX_REQUEST_DATA_BYTES
            length -= MAX_REQUEST_DATA_BYTES
        if length:
            checked.append((local, remote, length))
        if len(checked) > MAX_PIECES:
            raise ValueError(f"one call moves at most {MAX_PIECES} pieces")
    return checked


def _batches(pieces: list[Piece]) -> Iterator[list[Piece]]:
    start = size_bytes = 0
    for at, (_, _, length) in enumerate(pieces):
        if size_bytes + length > MAX_REQUEST_DATA_BYTES or at - start == MAX_REQUEST_PIECES:
            yield pieces[start:at]
            start, size_bytes = at, 0
        size_bytes += length
    yield pieces[start:]


class Transfers:
    def __init__(self, negotiator: Negotiator) -> None:
        self._negotiator = negotiator
        self._channel = channel = negotiator.channel
        self._windows: dict[bytes, _PeerWindow] = {}
        self._requests: deque[_Request] = deque()
        self._request_turn = asyncio.Lock()
        self._answered = Signal()
        negotiator.watchers.append(self._answered.notify)
        channel.handle(Record.WINDOW, records.WINDOW.size, self._on_window)
        channel.handle(Record.REVOKED, records.TOKEN_BYTES, self._on_revoked)
        channel.handle(Record.RESULT, 1 + MAX_REQUEST_DATA_BYTES, self._on_result)

    def _on_window(self, body: bytes) -> None:
        if len(body) != records.WINDOW.size:
            raise Violation("it announced a window in a record that is too short")
        token, *facts = records.WINDOW.unpack(body)
        window = self._windows[token] = _PeerWindow(*facts)
        if len(self._windows) > records.MAX_WINDOWS or window.address + window.length >= 1 << 64:
            raise Violation("it announced too many windows, or one that cannot exist")

    def _on_revoked(self, token: bytes) -> None:
        self._windows.pop(token, None)

    def _on_result(self, body: bytes) -> None:
        if not self._requests or not body:
            raise Violation("it answered a request that was not made")
        self._requests.popleft().result = body
        self._answered.notify()

    async def _find(self, token: bytes) -> _PeerWindow:
        self._channel.require_open()
        if token not in self._windows and len(token) == records.TOKEN_BYTES:
            # The token may have come another way, ahead of the announcement. An empty read is answered after that.
            await self._by_stream(False, token, memoryview(b""), [])
        if token not in self._windows:
            raise AccessError(_NO_WINDOW)
        return self._windows[token]

    async def read(self, token: Buffer, offset: int, length: int | None) -> bytearray:
        window = await self._find(bytes(flat_bytes(token)))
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
        name = bytes(flat_bytes(token))
        window = await self._find(name)
        if write and not window.writable:
            raise AccessError(_REFUSALS[records.READ_ONLY])
        checked = _checked(pieces, len(view), window.length)
        if not checked:
            return
        link = self._negotiator.active_link
        has_key = link and link.epoch == window.epoch and (write or link.can_read)
        # A cancelled write may still be in the stream, and must not land on top of a later one.
        may_overtake = not any(request.abandoned for request in self._requests)
        if link and has_key and may_overtake and await self._one_sided(link, write, name, window, view, checked):
            return
        # Whatever went wrong, the owner has the last word: it does the work, or says why not.
        await self._by_stream(write, name, view, checked)

    async def _one_sided(
        self, link: Link, write: bool, token: bytes, window: _PeerWindow, view: memoryview, pieces: list[Piece]
    ) -> bool:
        session, adapter = self._negotiator.session, link.station.adapter
        user = object()
        try:
            found = await registration.borrow(session, adapter, view, user, writable=not write)
            if not found:
                # Only the part that is used: pinning is the cost, and it counts against memlock.
                start, end = min(pieces)[0], max([local + length for local, _, length in pieces])
                access = Access.LOCAL_READ if write else Access.LOCAL_WRITE
                found = await registration.pin(session, adapter, view[start:end], access, user), -start
        except Refused:
            return False
        pinned, offset = found
        cancelled = False
        try:
            if not (region := pinned.region):
                return False
            local = (region.address + offset, region.lkey)
            transfer = Transfer(
                write, pieces, local, window.address, window.rkey, lambda: not cancelled and token in self._windows
            )
            link.one_sided.start_transfer(transfer)
            try:
                await transfer.ended.wait()
            except asyncio.CancelledError:
                cancelled = True
                await _wait_for_device(link, transfer)
                raise
            return transfer.succeeded
        finally:
            await pinned.let_go(user)

    async def _by_stream(self, write: bool, token: bytes, view: memoryview, pieces: list[Piece]) -> None:
        channel = self._channel
        in_flight: deque[tuple[_Request, list[Piece]]] = deque()
        try:
            for batch in _batches(pieces):
                async with self._request_turn:
                    await self._answered.until(
                        lambda: len(self._requests) < records.MAX_REQUESTS_IN_FLIGHT or channel.is_over
                    )
                    channel.require_open()
                    parts: list[bytes | memoryview] = [REQUEST.pack(token, len(batch))]
                    parts += [PIECE.pack(remote, length) for _, remote, length in batch]
                    if write:
                        parts += [view[local : local + length] for local, _, length in batch]
                    request = _Request()
                    self._requests.append(request)
                    in_flight.append((request, batch))
                    channel.put(Record.WRITE if write else Record.READ, b"".join(parts))
                while in_flight and in_flight[0][0].result is not None:
                    self._take_result(write, view, *in_flight.popleft())
            while in_flight:
                await self._answered.until(lambda: in_flight[0][0].result is not None or channel.is_over)
                self._take_result(write, view, *in_flight.popleft())
        finally:
            for request, _ in in_flight:
                request.abandoned = write

    def _take_result(self, write: bool, view: memoryview, request: _Request, batch: list[Piece]) -> None:
        """The caller's own task copies the data, so nothing touches the buffer after it is cancelled."""
        result = request.result
        if result and result[:1] != records.DONE:
            raise AccessError(_REFUSALS.get(result[:1], _NO_WINDOW))
        if not result or len(result) != 1 + (0 if write else sum(length for _, _, length in batch)):
            self._channel.lose("the peer broke the protocol: it answered a read with the wrong length")
            self._channel.require_open()
        elif not write:
            data, start = memoryview(result), 1
            for local, _, length in batch:
                view[local : local + length] = data[start : start + length]
                start += length


async def _wait_for_device(link: Link, transfer: Transfer) -> None:
    """Not even another cancellation ends this wait, since the device may still be writing to the caller's buffer."""
    link.one_sided.withdraw(transfer)
    why = Refusal(Reason.PATH_FAILED, "a cancelled transfer did not end in time")
    timer = asyncio.get_running_loop().call_later(CANCEL_SECONDS, link.fail, why)
    await wait_despite_cancellation(transfer.ended)
    timer.cancel()
