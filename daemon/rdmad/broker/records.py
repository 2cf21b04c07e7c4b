"""What the broker remembers of a holder, a client, a connection and a device."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rdmad.broker.states import GRANT_STATES, SHOWN_AS, State
from rdmad.config.settings import Sizing
from rdmad.devices.device import Device
from rdmad.devices.placement import Hints
from rdmad.host.process import Facts
from rdmad.policy.admission import Gate
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import HolderAccount, Holding
from rdmad.policy.paths import Known
from rdmad.protocol.connections import Request
from rdmad.protocol.devices import Gid
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.usage import ShortfallKind

MAX_WANTS_SHARED = 1024


class Wants(Request):
    """A request with the config's defaults filled in. Most connections ask for the same, and share one."""

    send_wr: int
    recv_wr: int
    min_send_wr: int
    min_recv_wr: int
    traffic_class: int
    service_level: int

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    @functools.cached_property
    def rung(self) -> Rung:
        return Rung(self.send_wr, self.recv_wr)

    @functools.cached_property
    def floor(self) -> Rung:
        return Rung(self.min_send_wr, self.min_recv_wr)

    @functools.cached_property
    def as_fields(self) -> dict[str, Any]:
        return self.model_dump(exclude={"peer"})


_FIELDS_WANTED = tuple(name for name in Request.model_fields if name != "peer")
_values_wanted = operator.itemgetter(*_FIELDS_WANTED)


def wants_filler(defaults: Sizing) -> Callable[[Request], Wants]:
    """A field that a request leaves out takes the setting of the same name."""

    @functools.lru_cache(MAX_WANTS_SHARED)
    def fill(*values: Any) -> Wants:
        given = {name: value for name, value in zip(_FIELDS_WANTED, values, strict=True) if value is not None}
        return Wants(**defaults.model_dump(include=set(_FIELDS_WANTED)) | given)

    return lambda request: fill(*_values_wanted(vars(request)))


@dataclass(slots=True, eq=False)
class Holder:
    """A process on the socket, or a name over HTTP."""

    serial: int
    name: str
    pid: int | None = None
    uid: int | None = None
    facts: Facts = field(default_factory=Facts)
    account: HolderAccount = field(default_factory=HolderAccount)
    bookings: dict["Booking", None] = field(default_factory=dict)
    clients: dict[str, "Client"] = field(default_factory=dict)
    run: "Run | None" = None
    spare_qps: int = 0  # Among its bookings.
    subscriptions: int = 0
    pins_refused: int = 0
    last_pin_refusal: Refusal | None = None
    peak_connections: int = 0
    peak_locked_bytes: int = 0

    @property
    def holds_something(self) -> bool:
        account = self.account
        return bool(
            self.connections or self.subscriptions or account.pool.slabs or account.pins or account.pinned_bytes
        )

    @property
    def connections(self) -> int:
        return len(self.bookings) - self.spare_qps


@dataclass(slots=True, eq=False)
class Client:
    """One user of the socket within a process, such as the library. What it takes is freed when it ends."""

    holder: Holder
    id: str

    @property
    def has_ended(self) -> bool:
        return self.holder.clients.get(self.id) is not self


@dataclass(slots=True, eq=False)
class BookedDevice:
    """The broker's side of one device."""

    serial: int
    device: Device
    gate: Gate["Booking"]
    bookings: dict["Booking", None] = field(default_factory=dict)  # All on it but spares.
    failures: int = 0  # Requests in a row that the device failed.
    rests: int = 0  # Rests in a row. Above 0, it is resting.
    being_checked: bool = False

    @property
    def connections(self) -> int:
        return len(self.bookings)


@dataclass(slots=True)
class Placement:
    """A rung on a port: being tried, or granted."""

    booked: BookedDevice
    port: int  # 0 for a reported QP, whose program chooses it.
    gid: Gid
    other_ports: int
    rung: Rung
    inline: int
    known: Known  # Of the way from this port to the peer.


class Step(NamedTuple):
    """A rung that was refused."""

    device: str
    port: int
    rung: Rung
    reason: Reason


@dataclass(slots=True)
class Walk:
    """A walk down the ladder that has not ended. Unless it waits for admission, it ends in the call that starts it."""

    placement: Placement | None
    wait_until: float | None = None  # Set when it first has to wait.
    on_end: Callable[[], None] | None = None


# The device is the one that the connections are on, if any.
ShortfallKey = tuple[Holder, ShortfallKind, Reason | None, BookedDevice | None]


@dataclass(slots=True, eq=False)
class Shortfall:
    """Connections that have less than they asked for, in the same way."""

    serial: int
    key: ShortfallKey
    since: float  # In seconds since 1970.
    detail: str
    connections: int = 0


@dataclass(slots=True, eq=False)
class Booking:
    """One row in the books: a connection that was asked for, a spare QP, or a QP that `rdmactl run` has reported."""

    serial: int
    id: str
    holder: Holder
    wants: Wants
    hints: Hints
    holding: Holding
    ttl_seconds: float | None
    state: State = State.NEW  # Only `Books` changes it.
    client: Client | None = None
    placement: Placement | None = None
    walk: Walk | None = None
    steps: tuple[Step, ...] = ()
    cause: Refusal | None = None  # The last refusal on the first device tried.
    was_active: bool = False
    blocks_rung: Rung | None = None  # The rung that its blocks were taken for.
    keeps_blocks: bool = False  # Through refusals, because it means to return to RDMA.
    is_stored: bool = False
    is_unclaimed: bool = False  # It is from before a restart, and its holder has not said that it still has it.
    shortfall: Shortfall | None = None

    @property
    def is_grant(self) -> bool:
        return self.state in GRANT_STATES

    @property
    def is_listed(self) -> bool:
        return self.state in SHOWN_AS

    @property
    def is_elastic(self) -> bool:
        made, asked = self.placement if self.state is State.REPORTED else None, self.wants
        return made is not None and (made.rung, made.inline) != (asked.rung, asked.inline)

    @property
    def on_tcp(self) -> bool:
        return self.state is State.ON_TCP


@dataclass(slots=True, eq=False)
class Run:
    """The preload library in one process, for as long as its socket is open."""

    holder: Holder
    number: int
    qps: dict[int, Booking] = field(default_factory=dict)  # By the library's serial.
    region_bytes: int = 0
    leased: tuple[int, int] = (0, 0)  # QPs and bytes.
    last_refusal: Refusal | None = None
    may_wait_at: float = 0

    @property
    def has_ended(self) -> bool:
        return self.holder.run is not self
