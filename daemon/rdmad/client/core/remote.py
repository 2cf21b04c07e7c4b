"""The stream's records for remote memory, and the keys that reach it."""

import itertools
import operator
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rdmad.client.core.pieces import MAX_PIECE_BYTES, Columns, Piece
from rdmad.client.core.wire import Record, Violation
from rdmad.protocol.fabrics import SMALLEST_MTU

TOKEN_BYTES = 16
MAX_WINDOWS = 65_536
MAX_KEYS_PER_WINDOW = 4096
# Beyond each window's first. Windows whose keys find no room are reached through the stream.
MAX_FURTHER_KEYS = 65_536
MAX_REQUESTS_IN_FLIGHT = 8
MAX_REQUEST_PIECES = 4096
MAX_REQUEST_DATA_BYTES = MAX_PIECE_BYTES

# token, length, writable, epoch of the key (0 if there is none), address, rkey
WINDOW = struct.Struct(f"<{TOKEN_BYTES}sQ?QQI")
FURTHER_KEY = struct.Struct("<QQI")  # Any number may follow: offset, address, rkey
# token, number of pieces; then the pieces, and for a write their data. Results come in the order of the requests.
REQUEST = struct.Struct(f"<{TOKEN_BYTES}sI")
PIECE = struct.Struct("<QI")  # offset, length
MAX_REQUEST_BYTES = REQUEST.size + MAX_REQUEST_PIECES * PIECE.size + MAX_REQUEST_DATA_BYTES

# The first byte of a result. A read's data follows.
DONE, NO_SUCH_WINDOW, OUT_OF_RANGE, READ_ONLY = b"\0", b"\1", b"\2", b"\3"

LIMITS: dict[int, int] = {
    Record.WINDOW: WINDOW.size + (MAX_KEYS_PER_WINDOW - 1) * FURTHER_KEY.size,
    Record.REVOKED: TOKEN_BYTES,
    Record.READ: MAX_REQUEST_BYTES,
    Record.WRITE: MAX_REQUEST_BYTES,
    Record.RESULT: 1 + MAX_REQUEST_DATA_BYTES,
}


class Key(NamedTuple):
    """It reaches a buffer from this offset up to the next key's."""

    offset: int
    address: int
    key: int


class Announcement(NamedTuple):
    """One of the peer's windows."""

    length: int
    writable: bool
    epoch: int  # 0 if there are no keys.
    keys: list[Key]


def pack_announcement(token: bytes, window: Announcement) -> bytes:
    first, *further = window.keys or [Key(0, 0, 0)]
    head = WINDOW.pack(token, window.length, window.writable, window.epoch, first.address, first.key)
    return b"".join([head, *itertools.starmap(FURTHER_KEY.pack, further)])


def unpack_announcement(body: bytes) -> tuple[bytes, Announcement]:
    if len(body) < WINDOW.size or (len(body) - WINDOW.size) % FURTHER_KEY.size:
        raise Violation("it announced a window in a record that is too short")
    token, length, writable, epoch, *first = WINDOW.unpack_from(body)
    keys = [Key(0, *first), *itertools.starmap(Key, FURTHER_KEY.iter_unpack(body[WINDOW.size :]))]
    ends = [*(key.offset for key in keys[1:]), length]
    for key, end in zip(keys, ends, strict=True):
        if end < key.offset or key.address + end - key.offset >= 1 << 64:
            raise Violation("it announced a window that cannot exist")
    return token, Announcement(length, writable, epoch, keys)


class Leg(NamedTuple):
    """Pieces that lie under one key at each end. The addresses are those that offset 0 would have."""

    pieces: Columns
    local: tuple[int, int]  # address, lkey
    remote_address: int
    rkey: int


def _cut_at_keys(pieces: Columns, ours: list[Key], theirs: list[Key]) -> dict[tuple[int, int], Columns]:
    """By the positions of both keys, so that scattered pieces still make long chains."""
    our_ends, their_ends = ([*(key.offset for key in keys[1:]), 1 << 64] for keys in (ours, theirs))
    by_keys: dict[tuple[int, int], list[Piece]] = defaultdict(list)
    for piece in pieces.rows():
        while True:
            local, remote, length = piece
            near, far = bisect_right(our_ends, local), bisect_right(their_ends, remote)
            if local + length <= our_ends[near] and remote + length <= their_ends[far]:
                break
            size_bytes = min(our_ends[near] - local, their_ends[far] - remote)
            by_keys[near, far].append((local, remote, size_bytes))
            piece = local + size_bytes, remote + size_bytes, length - size_bytes
        by_keys[near, far].append(piece)
    return {keys: Columns.of(each) for keys, each in by_keys.items()}


def legs(pieces: Columns, ours: list[Key], theirs: list[Key]) -> list[Leg]:
    by_keys = {(0, 0): pieces} if len(ours) == len(theirs) == 1 else _cut_at_keys(pieces, ours, theirs)
    keyed = [(ours[near], theirs[far], each) for (near, far), each in by_keys.items()]
    return [
        Leg(each, (near.address - near.offset, near.key), far.address - far.offset, far.key)
        for near, far, each in keyed
    ]


def with_one_packet_last(pieces: Columns) -> Columns:
    """The same bytes. One packet cannot arrive in part, and it fails if a read before it has failed the QP."""
    local_offsets, remote_offsets, lengths = pieces
    if not (head_bytes := (lengths[-1] - 1) // SMALLEST_MTU * SMALLEST_MTU):
        return pieces
    tail = local_offsets[-1] + head_bytes, remote_offsets[-1] + head_bytes, lengths[-1] - head_bytes
    cut = Columns(*map(operator.add, pieces, Columns.of([tail])))
    cut.lengths[-2] = head_bytes
    return cut


class Request(NamedTuple):
    """The peer's read or write, as it came through the stream."""

    write: bool
    token: bytes
    spans: list[tuple[int, int]]  # offset, length
    size_bytes: int
    data: memoryview

    def serve(self, view: memoryview, *, writable: bool) -> bytes:
        """Carries it out on a window's memory, and gives the result."""
        if self.write and not writable:
            return READ_ONLY
        if any(offset + length > len(view) for offset, length in self.spans):
            return OUT_OF_RANGE
        if not self.write:
            return b"".join([DONE, *(view[offset : offset + length] for offset, length in self.spans)])
        start = 0
        for offset, length in self.spans:
            view[offset : offset + length] = self.data[start : start + length]
            start += length
        return DONE


def pack_request(write: bool, token: bytes, view: memoryview, batch: list[Piece]) -> bytes:
    spans = [PIECE.pack(remote, length) for _, remote, length in batch]
    data = [view[local : local + length] for local, _, length in batch] if write else []
    return b"".join([REQUEST.pack(token, len(batch)), *spans, *data])


def unpack_request(write: bool, body: bytes) -> Request:
    token, count = REQUEST.unpack_from(body) if len(body) >= REQUEST.size else (b"", 0)
    data_from = REQUEST.size + count * PIECE.size
    spans = list(PIECE.iter_unpack(body[REQUEST.size : data_from])) if data_from <= len(body) else []
    size_bytes = sum(length for _, length in spans)
    if len(body) != data_from + size_bytes * write or size_bytes > MAX_REQUEST_DATA_BYTES:
        raise Violation("it sent a read or write whose lengths do not add up")
    return Request(write, token, spans, size_bytes, memoryview(body)[data_from:])


def batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Each fits one request. With no pieces, there is one that is empty."""
    batch: list[Piece] = []
    size_bytes = 0
    for piece in pieces:
        if size_bytes + piece[2] > MAX_REQUEST_DATA_BYTES or len(batch) == MAX_REQUEST_PIECES:
            yield batch
            batch, size_bytes = [], 0
        batch.append(piece)
        size_bytes += piece[2]
    yield batch
