"""What the broker remembers of a holder, a connection and a device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rdmad.devices.device import Device
from rdmad.devices.placement import Hints
from rdmad.host.process import Facts
from rdmad.policy.admission import Gate
from rdmad.policy.config import Sizing
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import HolderAccount, Holding
from rdmad.protocol.connections import Request, State
from rdmad.protocol.devices import Gid
from rdmad.protocol.reasons import Reason, Refusal

MAX_WANTS_SHARED = 1024


class Wants(NamedTuple):
    """A request with the config's defaults filled in."""

    device: str | None
    rung: Rung
    floor: Rung
    inline: int
    min_inline: int
    pooled: bool
    block_size: int
    send_sge: int
    recv_sge: int
    traffic_class: int
    service_level: int
    fallback: bool
    will_confirm: bool


@functools.lru_cache(MAX_WANTS_SHARED)
def _shared(wants: Wants) -> Wants:
    """Most connections ask for the same, so they can share one copy."""
    return wants


def wants_of(request: Request, defaults: Sizing) -> Wants:
    return _shared(
        Wants(
            request.device,
            Rung(request.send_wr or defaults.send_wr, request.recv_wr or defaults.recv_wr),
            Rung(request.min_send_wr or defaults.min_send_wr, request.min_recv_wr or defaults.min_recv_wr),
            request.inline,
            request.min_inline,
            request.pooled,
            request.block_size,
            request.send_sge,
            request.recv_sge,
            defaults.traffic_class if request.traffic_class is None else request.traffic_class,
            defaults.service_level if request.service_level is None else request.service_level,
            request.fallback,
            request.will_confirm,
        )
    )


@dataclass(slots=True, eq=False)
class Holder:
    """A process on the socket, or a name over HTTP."""

    serial: int
    name: str
    pid: int | None = None
    uid: int | None = None
    facts: Facts = field(default_factory=Facts)
    account: HolderAccount = field(default_factory=HolderAccount)
    records: dict["Record", None] = field(default_factory=dict)
    subscriptions: int = 0
    peak_connections: int = 0
    peak_locked_bytes: int = 0

    @property
    def holds_something(self) -> bool:
        return bool(self.records or self.subscriptions or self.account.pool.slabs or self.account.pins)


@dataclass(slots=True, eq=False)
class Post:
    """The broker's side of one device."""

    serial: int
    device: Device
    gate: Gate["Record"]
    records: dict["Record", None] = field(default_factory=dict)
    failures: int = 0  # Requests in a row that the device failed.
    rests: int = 0  # Rests in a row. Above 0, it is resting.
    being_checked: bool = False


class Seat(NamedTuple):
    """A rung on a port: being tried, or granted."""

    post: Post
    port: int
    gid: Gid
    other_ports: int
    rung: Rung
    inline: int


class Step(NamedTuple):
    """A rung that was refused."""

    device: str
    port: int
    rung: Rung
    reason: Reason


@dataclass(slots=True)
class Walk:
    """A walk down the ladder that has not ended. Unless it waits for admission, it ends in the call that starts it."""

    seat: Seat | None
    wait_until: float
    on_end: Callable[[], None] | None = None


@dataclass(slots=True, eq=False)
class Record:
    serial: int
    id: str
    holder: Holder
    wants: Wants
    hints: Hints
    holding: Holding
    ttl_seconds: float | None
    state: State | None = None  # None until its first walk ends, and again once it is closed.
    seat: Seat | None = None
    walk: Walk | None = None
    steps: tuple[Step, ...] = ()
    cause: Refusal | None = None  # The last refusal on the first device tried.
    on_tcp: bool = False
    was_active: bool = False
    blocks_rung: Rung | None = None  # The rung that its blocks were taken for.
    keeps_blocks: bool = False  # Through refusals, because it means to return to RDMA.
    is_stored: bool = False
    is_unclaimed: bool = False  # It is from before a restart, and its holder has not said that it still has it.
