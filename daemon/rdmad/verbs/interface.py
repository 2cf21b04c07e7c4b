"""What rdmad needs of a verbs provider. Every failure is an OSError that carries the provider's errno.

Calls that make, connect or destroy an object can block. Posting, polling and arming never do.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from enum import IntEnum, IntFlag
from typing import NamedTuple


class Access(IntFlag):
    LOCAL_READ = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    MW_BIND = 16


class Status(IntEnum):
    """Of a completion, from enum ibv_wc_status. An adapter has more."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    GENERAL_ERR = 21


class Caps(NamedTuple):
    send_wr: int
    recv_wr: int
    inline: int = 0
    send_sge: int = 1
    recv_sge: int = 1


NO_SIZE_LIMIT = (1 << 63) - 1


class Limits(NamedTuple):
    max_qp: int
    max_qp_wr: int
    max_cqe: int
    max_sge: int
    max_mr: int
    max_reads: int  # RDMA reads in flight on one QP, in either direction
    windows: bool  # Of type 2, as the device's flags claim.
    max_mr_bytes: int = NO_SIZE_LIMIT
    max_srq_wr: int = 0  # Only to explain other programs' refusals, so no profile has it.


class PathAttributes(NamedTuple):
    """All that takes a QP to the ready-to-send state."""

    gid_index: int
    mtu: int
    traffic_class: int
    service_level: int
    psn: int
    reads: int
    remote_qp: int
    remote_psn: int
    remote_lid: int  # 0 on RoCE
    remote_gid: bytes
    is_global: bool = True  # Packets carry a global routing header (GRH).
    # Credits rule receiver-not-ready out, so for the library it is a fault and not something to wait for.
    rnr_retries: int = 0


Block = tuple[int, int]  # address, lkey
Span = tuple[range, int]  # the addresses of consecutive blocks, lkey
Columns = tuple["array[int]", "array[int]", "array[int]"]  # local and remote offsets of type Q, lengths of type I
Completion = tuple[int, int, int]  # wr_id, status, bytes received

RECEIVE_ID = 0  # Receives complete in order, so they need no ids of their own.
POLL_BATCH = 256


class Region(ABC):
    address: int
    lkey: int
    rkey: int

    @abstractmethod
    def close(self) -> None: ...


class MemoryWindow(ABC):
    """A type-2 memory window. Closing it unbinds it, even from a QP that has failed."""

    rkey: int

    @abstractmethod
    def close(self) -> None: ...


def next_key(rkey: int) -> int:
    """Only the low 8 bits change with a bind, so a window's keys recur after 256."""
    return rkey & ~0xFF | (rkey + 1) & 0xFF


class CompletionQueue(ABC):
    @abstractmethod
    def arm(self) -> None:
        """Asks for one event, at the next completion."""

    @abstractmethod
    def poll(self) -> list[Completion]:
        """Up to POLL_BATCH completions."""

    @abstractmethod
    def close(self) -> None: ...


class CompletionChannel(ABC):
    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def take_events(self) -> list[CompletionQueue]:
        """Some of the queues that have fired. The descriptor stays readable while there are more.

        Raises OSError once the device is gone, and the descriptor then stays readable for good.
        """

    @abstractmethod
    def close(self) -> None: ...


class QueuePair(ABC):
    """A reliable connected QP. Each ring's work requests are filled in once, and then posted by slot."""

    number: int
    caps: Caps

    @abstractmethod
    def prepare(self, port: int, pkey_index: int = 0) -> None:
        """Moves to INIT, in which receives can be posted."""

    @abstractmethod
    def connect(self, path: PathAttributes) -> None: ...

    @abstractmethod
    def build_receive_ring(self, spans: Sequence[Span], length: int) -> None: ...

    @abstractmethod
    def build_send_ring(self, spans: Sequence[Span], length: int) -> None: ...

    @abstractmethod
    def post_receives(self, first: int, count: int) -> None:
        """Posts `count` slots from `first` on, round the ring's end if need be."""

    @abstractmethod
    def post_sends(self, first: int, count: int, last_length: int, wr_id: int | None, inline: bool) -> None:
        """Posts full blocks but for the last, which is signalled if it has a `wr_id` and may be inline."""

    @abstractmethod
    def post_transfers(
        self, write: bool, pieces: Columns, local: Block, remote_address: int, rkey: int, wr_id: int
    ) -> None:
        """Posts one RDMA write or read for each piece, and signals the last."""

    @abstractmethod
    def post_bind(
        self, window: MemoryWindow, region: Region, address: int, length: int, access: Access, wr_id: int
    ) -> None:
        """Binds the window under its next key, which `window.rkey` then holds. If it raises, the QP is unharmed."""

    @abstractmethod
    def post_invalidate(self, window: MemoryWindow, wr_id: int) -> None: ...

    @abstractmethod
    def fail(self) -> None:
        """Moves to the error state, which flushes all that is posted."""

    @abstractmethod
    def close(self) -> None: ...


class ProtectionDomain(ABC):
    """A region's keys work only on the QPs of its domain."""

    @abstractmethod
    def close(self) -> None: ...


class Context(ABC):
    """An open device. It has one protection domain from the start, for whatever names no other."""

    limits: Limits

    @abstractmethod
    def active_mtu(self, port: int) -> int: ...

    @abstractmethod
    def needs_grh(self, port: int) -> bool:
        """On InfiniBand, a virtual function may be reachable only by its GID. RoCE always is."""

    @abstractmethod
    def create_domain(self) -> ProtectionDomain: ...

    @abstractmethod
    def register(self, memory: memoryview, access: Access, domain: ProtectionDomain | None = None) -> Region: ...

    @abstractmethod
    def create_window(self) -> MemoryWindow: ...

    @abstractmethod
    def create_channel(self) -> CompletionChannel: ...

    @abstractmethod
    def create_cq(self, entries: int, channel: CompletionChannel | None) -> CompletionQueue: ...

    @abstractmethod
    def create_qp(self, cq: CompletionQueue, caps: Caps, domain: ProtectionDomain | None = None) -> QueuePair: ...

    @abstractmethod
    def close(self) -> None: ...
