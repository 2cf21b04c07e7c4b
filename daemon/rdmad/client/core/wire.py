"""What two peers say to each other. See docs/wire-protocol.md. Any change but an optional field needs a new version."""

import functools
import io
import struct
from collections.abc import Callable, Mapping
from enum import IntEnum
from ipaddress import IPv6Address
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter

from rdmad.protocol.connections import MAX_ADDRESSES_CACHED, BlockSize, Depth
from rdmad.protocol.fabrics import FabricName, Mtu

VERSIONS = [2]
MAX_MESSAGE_BYTES = 1 << 31
MAX_CONTROL_BYTES = 4096
MAX_FRAME_DATA_BYTES = 2 << 20
USUAL_FRAME_DATA_BYTES = 256 << 10  # Every peer takes this much.

PREFIX = struct.Struct("<BI")  # kind, length: before each frame and each record
SEGMENT = struct.Struct("<QQQQ")  # offset of the data, bytes received, cost consumed, receives posted
WHOLE = struct.Struct(SEGMENT.format + PREFIX.format[1:])  # a segment that starts with a record
STATUS = struct.Struct("<QQQQ")  # epoch, bytes received, cost consumed, receives posted


class Frame(IntEnum):
    """On the TCP socket. No text protocol starts with these bytes, so a stranger is known by its first."""

    HELLO = 0xD1
    CONTROL = 0xD2
    STATUS = 0xD3
    SEGMENT = 0xD4


class Record(IntEnum):
    """In the stream, which segments carry over either transport."""

    MESSAGE = 1
    END = 2
    WINDOW = 3
    REVOKED = 4
    READ = 5
    WRITE = 6
    RESULT = 7


class Violation(Exception):
    """The peer broke the protocol."""


Sink = Callable[[memoryview], object]


class Splitter:
    """Cuts bytes into (kind, body). It takes memory only for bytes that have arrived, whatever a length claims.

    `on_cut` sees the start of a body that has not all arrived. If it returns a sink, that gets the rest as it comes,
    and `on_body` is not called.
    """

    def __init__(
        self,
        limits: Mapping[int, int],
        on_body: Callable[[int, memoryview | bytes], None],
        on_cut: Callable[[int, memoryview], Sink | None] = lambda kind, start: None,
    ) -> None:
        self.limits = limits
        self.unfinished_kind: int | None = None  # That of the body that has begun and not ended.
        self._on_body = on_body
        self._on_cut = on_cut
        self._prefix = b""
        self._sink: Sink | None = None
        self._body: io.BytesIO | None = None
        self._missing = 0

    def feed(self, data: bytes | memoryview) -> None:
        view = memoryview(self._prefix + data if self._prefix else data)
        self._prefix = b""
        at, end = 0, len(view)
        if self._sink:
            at = min(self._missing, end)
            self._missing -= at
            self._sink(view[:at])
            if self._missing:
                return
            body, self._body, self._sink = self._body, None, None
            if body and self.unfinished_kind is not None:
                self._on_body(self.unfinished_kind, body.getvalue())
        self.unfinished_kind = None
        while end - at >= PREFIX.size:
            kind, length = PREFIX.unpack_from(view, at)
            if length > self.limits.get(kind, -1):
                raise self._refusal(kind, length)
            start = at + PREFIX.size
            at = start + length
            if at > end:
                self.unfinished_kind, self._missing = kind, at - end
                self._sink = self._on_cut(kind, view[start:])
                if not self._sink:
                    self._body = io.BytesIO()
                    self._sink = self._body.write
                    self._sink(view[start:])
                return
            self._on_body(kind, view[start:at])
        if at < end:
            self._prefix, self.unfinished_kind = bytes(view[at:]), view[at]
            if view[at] not in self.limits:
                raise self._refusal(view[at], 0)

    def feed_all(self, parts: list[memoryview]) -> None:
        """They are of one length. Those in the midst of a body go into it with one call."""
        at = 0
        while at < len(parts):
            if self._body and (inside := parts[at : at + (self._missing - 1) // len(parts[0])]):
                self._body.writelines(inside)
                self._missing -= len(inside) * len(parts[0])
                at += len(inside)
            else:
                self.feed(parts[at])
                at += 1

    def _refusal(self, kind: int, length: int) -> Violation:
        if kind in self.limits:
            return Violation(f"it announced {length} bytes, where the limit is {self.limits[kind]}")
        return Violation("it does not speak rdmad's protocol")


class _Message(BaseModel):
    model_config = ConfigDict(extra="ignore", frozen=True, defer_build=True)


@functools.lru_cache(MAX_ADDRESSES_CACHED)
def packed_gid(text: str) -> bytes:
    if "%" in text:
        raise ValueError("a GID has no scope")
    return IPv6Address(text).packed


def _check_gid(text: str) -> str:
    try:
        packed_gid(text)
    except ValueError:
        raise ValueError("should be an IPv6 address") from None
    return text


GidText = Annotated[str, AfterValidator(_check_gid)]
Epoch = Annotated[int, Field(ge=1, lt=1 << 63)]
Word = Annotated[str, Field(pattern=r"^[a-z_]{1,32}$")]
Sentence = Annotated[str, Field(max_length=400)]


class Hello(_Message):
    protocol: Literal["rdmad"]
    versions: list[int]
    connector: bool
    max_message_bytes: int = Field(ge=0, le=MAX_MESSAGE_BYTES)
    window_bytes: int = Field(ge=1, le=1 << 40)
    fallback: bool
    max_frame_data_bytes: int = Field(USUAL_FRAME_DATA_BYTES, ge=USUAL_FRAME_DATA_BYTES)
    timeout_seconds: float | None = Field(None, gt=0, allow_inf_nan=False)


class Endpoint(_Message):
    """A QP that is ready to be connected, with its receives posted."""

    simulated: bool
    gid: GidText
    lid: int = Field(ge=0, le=0xFFFF)
    mtu: Mtu
    qp: int = Field(ge=0, lt=1 << 48)
    psn: int = Field(ge=0, lt=1 << 24)
    reads: int = Field(ge=0, le=255)
    recv_wr: Depth
    block_size: BlockSize
    has_other_ports: bool
    fabric: FabricName | None = None
    pkey: int | None = Field(None, ge=0, le=0xFFFF)
    needs_grh: bool = False


class Propose(_Message):
    """The connector opens an epoch. With no `gid` it has no RDMA."""

    type: Literal["propose"] = "propose"
    epoch: Epoch
    gid: GidText | None
    routed: bool  # The GID is an IP address.
    try_another_port: bool
    fabric: FabricName | None = None


class Offer(_Message):
    type: Literal["offer"] = "offer"
    epoch: Epoch
    endpoint: Endpoint | None
    reason: Word | None = None
    fabric: FabricName | None = None  # That of the sender's port, even if it offers no QP.


class Down(_Message):
    """The sender has given up this epoch's QP."""

    type: Literal["down"] = "down"
    epoch: Epoch
    reason: Word
    detail: Sentence
    mtu: Mtu | None = None  # The largest that passed, if a larger probe did not.


class Settled(_Message):
    """The connector ends the handshake. If that is `early`, an epoch is still under way."""

    type: Literal["settled"] = "settled"
    early: bool = False
    by_choice: bool = False  # Nothing is wrong: its program has asked not to wait.


class Nudge(_Message):
    """The acceptor may be able to have RDMA now."""

    type: Literal["nudge"] = "nudge"


Control = Propose | Offer | Down | Settled | Nudge
CONTROL: TypeAdapter[Control] = TypeAdapter(
    Annotated[Control, Field(discriminator="type")], config=ConfigDict(defer_build=True)
)
