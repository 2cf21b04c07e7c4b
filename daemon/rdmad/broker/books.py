"""The broker's tables, and the few changes that keep them in step with the ledger."""

import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from rdmad.broker.events import Events
from rdmad.broker.records import BookedDevice, Booking, Holder, Placement, Wants, wants_filler
from rdmad.broker.shortfalls import Shortfalls
from rdmad.broker.states import TRANSITIONS, Change, State
from rdmad.config.settings import Config
from rdmad.devices.placement import Hints
from rdmad.host.process import Facts
from rdmad.policy.deadlines import Deadlines
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import HolderAccount, Holding, Ledger
from rdmad.policy.paths import Paths
from rdmad.policy.pool import Slab
from rdmad.policy.quotas import Quota
from rdmad.policy.shares import Owner, Shares
from rdmad.policy.spare_qps import MAX_SPARE_QPS, SHARED_SHORTAGES
from rdmad.protocol.errors import Unavailable
from rdmad.protocol.events import Event
from rdmad.protocol.identity import Identity
from rdmad.protocol.reasons import Reason

MAX_CONNECTIONS = 1_000_000
MAX_HOLDERS = 65_536
SPARE_SLAB_SECONDS = 5

_INTERRUPTED = State.INTERRUPTED

PortDowns = dict[tuple[str, int], float]  # When each last went down, by its device's id and its number.
Due = (
    tuple[Literal["lease", "offer", "wait", "spare_qp"], Booking]
    | tuple[Literal["spare_slabs"], Holder]
    | tuple[Literal["rest", "admit"], BookedDevice]
    | tuple[Literal["store"], None]
)


class Books:
    def __init__(self, config: Config, host_bytes: int, clock: Callable[[], float]) -> None:
        self.administrators = {0}  # Their uids.
        self.max_processes = MAX_HOLDERS  # Among the holders. Each takes a descriptor.
        self.clock = clock
        self.host_bytes = host_bytes
        self.holders: dict[str, Holder] = {}
        self.bookings: dict[str, Booking] = {}
        self.spare_qps: dict[str, Booking] = {}  # Those of the bookings that are.
        self.devices: dict[str, BookedDevice] = {}
        self.shortfalls = Shortfalls()
        self.fallbacks: Counter[str] = Counter()
        self.pins_refused: Counter[str] = Counter()
        self.sizing_steps: Counter[tuple[str, str]] = Counter()
        self.events = Events()
        self.deadlines: Deadlines[Due] = Deadlines()
        self.on_deadline: Callable[[float], None] = lambda due: None
        self.last_serial = 0
        # What is yet to be stored. `flush` writes it, if there is a database.
        self.changed: dict[Booking, None] = {}
        self.dead_rows: list[tuple[int]] = []
        self.port_downs: PortDowns = {}
        self.flush: Callable[[], None] = self._forget_changes
        self.storage_failure: str | None = None
        # Random for each run, so that no id is ever used twice.
        self._run = secrets.token_hex(5)
        self._process_shares, self._row_shares, self._spare_shares = Shares(), Shares(), Shares()
        self._holder_of: dict[HolderAccount, Holder] = {}
        self._released: dict[Holder, list[str]] = {}
        self.ledger = Ledger(lambda: f"{self._run}-s{self.next_serial()}", self._note_release)
        self.reconfigure(config)

    @property
    def tcp_connections(self) -> int:
        return self.shortfalls.connections["tcp"]

    def next_serial(self) -> int:
        self.last_serial += 1
        return self.last_serial

    def reconfigure(self, config: Config) -> None:
        """A lowered limit takes nothing from anybody. It only refuses more."""
        self.revoke_spare_qps()
        self.config = config
        self.paths = Paths()
        self.wants_of = wants_filler(config.sizing)
        self.floor = Rung(config.sizing.min_send_wr, config.sizing.min_recv_wr)
        self.ledger.queues.limit_bytes = config.sizing.queue_memory.of(self.host_bytes)
        self.ledger.slabs.limit_bytes = config.pool.limit.of(self.host_bytes)
        self.quotas = [Quota.of(each, self.host_bytes) for each in config.quota]
        for holder in self.holders.values():
            holder.account.set_quotas(self.quotas_of(holder))
        for booked in self.devices.values():
            booked.gate.slots = config.admission.setups_per_device
            self.set_deadline(("admit", booked), 0)

    def new_id(self) -> tuple[int, str]:
        serial = self.next_serial()
        return serial, f"{self._run}-{serial}"

    def set_deadline(self, what: Due, after_seconds: float) -> None:
        due = self.clock() + after_seconds
        self.deadlines.set(what, due)
        self.on_deadline(due)

    def owner_of(self, uid: int | None) -> Owner:
        return None if uid in self.administrators else uid

    def holder(self, name: str, pid: int | None = None, uid: int | None = None) -> Holder:
        """Only administrators can make one with no user, over HTTP."""
        if name in self.holders:
            return self.holders[name]
        if pid is None:
            is_full = len(self.holders) - self._process_shares.total >= MAX_HOLDERS
            why = f"there are {MAX_HOLDERS} holders already" if is_full else None
        else:
            why = self._process_shares.why_no_room(self.owner_of(uid), self.max_processes, "holders")
        if why:
            raise Unavailable(why)
        return self.enter_holder(name, pid, uid)

    def enter_holder(self, name: str, pid: int | None, uid: int | None) -> Holder:
        account = HolderAccount(self.owner_of(uid))
        holder = self.holders[name] = self._holder_of[account] = Holder(
            self.next_serial(), name, pid, uid, account=account
        )
        self._process_shares.count(account.owner, pid is not None)
        account.set_quotas(self.quotas_of(holder))
        return holder

    def announce(self, kind: str, holder: Holder, **fields: Any) -> None:
        self.events.publish(Event(kind=kind, holder=holder.name, uid=holder.uid, **fields))

    def quotas_of(self, holder: Holder) -> tuple[Quota, ...]:
        if not self.quotas:
            return ()
        who = Identity(holder.name) if holder.pid is None else holder.facts.identity._replace(uid=holder.uid)
        return tuple(quota.share_of(who) for quota in self.quotas if quota.settings.covers(who))

    def learn(self, holder: Holder, facts: Facts) -> None:
        """A process may have moved to another cgroup, or dropped its privileges."""
        holder.facts = facts
        holder.uid = holder.uid if facts.uid is None else facts.uid
        account, owner = holder.account, self.owner_of(holder.uid)
        account.set_quotas(self.quotas_of(holder))
        # What it took as root was counted as root's, and must be given back as that.
        if owner != account.owner and not (holder.bookings or holder.clients or holder.holds_something):
            self._process_shares.count(account.owner, -1)
            self._process_shares.count(owner, +1)
            account.owner = owner

    def remove_holder(self, holder: Holder) -> None:
        """It must have no connections left."""
        self.deadlines.cancel(("spare_slabs", holder))
        self.ledger.release_spare_slabs(holder.account)
        for pin_id in list(holder.account.pins):
            self.ledger.unpin(holder.account, pin_id)
        self._released.pop(holder, None)
        self._process_shares.count(holder.account.owner, -(holder.pid is not None))
        del self.holders[holder.name], self._holder_of[holder.account]

    def why_no_row(self, holder: Holder, *, spare: bool = False) -> str | None:
        owner = holder.account.owner
        why = self._spare_shares.why_no_room(owner, MAX_SPARE_QPS, "spare QPs") if spare else None
        return why or self._row_shares.why_no_room(owner, MAX_CONNECTIONS, "connections")

    def add_booking(self, holder: Holder, wants: Wants, hints: Hints, ttl_seconds: float | None) -> Booking:
        if why := self.why_no_row(holder):
            self.forget_if_idle(holder)
            raise Unavailable(why)
        serial, record_id = self.new_id()
        booking = Booking(serial, record_id, holder, wants, hints, Holding(holder.account), ttl_seconds)
        self.enter(booking)
        return booking

    def enter(self, booking: Booking) -> None:
        """Every row comes in here, whatever its kind."""
        holder = booking.holder
        self.bookings[booking.id] = booking
        holder.bookings[booking] = None
        self._row_shares.count(holder.account.owner, +1)
        if booking.state is State.SPARE:
            self.spare_qps[booking.id] = booking
            self._count_spare(holder, +1)
        holder.peak_connections = max(holder.peak_connections, holder.connections)

    def strike_out(self, booking: Booking) -> None:
        holder = booking.holder
        del self.bookings[booking.id], holder.bookings[booking]
        self._row_shares.count(holder.account.owner, -1)
        if self.spare_qps.pop(booking.id, None):
            self.deadlines.cancel(("spare_qp", booking))
            self._count_spare(holder, -1)

    def _count_spare(self, holder: Holder, change: int) -> None:
        holder.spare_qps += change
        self._spare_shares.count(holder.account.owner, change)

    def remove_booking(self, booking: Booking) -> None:
        self.unplace(booking)
        self.release_blocks(booking)
        self.deadlines.cancel(("lease", booking))
        self.move(booking, Change.CLOSE)
        self.strike_out(booking)
        self.forget_if_idle(booking.holder)

    def revoke_spare_qps(self, which: Callable[[Booking], bool] | None = None) -> bool:
        """True if there were any. A holder that is stopped destroys its own only when it runs again."""
        spares = list(filter(which, self.spare_qps.values()))
        for spare in spares:
            self.remove_booking(spare)
        for holder in dict.fromkeys(spare.holder for spare in spares):
            self.announce("spare_qps_revoked", holder)
        return bool(spares)

    def revoke_spare_qps_for(self, holder: Holder, reason: Reason) -> bool:
        """Those that may be what the holder lacks."""
        return self.revoke_spare_qps(
            lambda spare: reason in SHARED_SHORTAGES or (reason == Reason.MEMLOCK and spare.holder is holder)
        )

    def forget_if_idle(self, holder: Holder) -> None:
        if holder.pid is None and not holder.holds_something:
            self.remove_holder(holder)

    def place(self, booking: Booking, placement: Placement) -> None:
        booking.placement = placement
        placement.booked.bookings[booking] = None
        holder = booking.holder
        if holder.account.locked_bytes > holder.peak_locked_bytes:
            holder.peak_locked_bytes = holder.account.locked_bytes
        self.changed[booking] = None

    def unplace(self, booking: Booking) -> None:
        self.changed[booking] = None
        if booking.placement:
            booking.placement.booked.bookings.pop(booking, None)
            self.ledger.release_qp(booking.holding)
            booking.placement = None

    def move(self, booking: Booking, change: Change) -> None:
        booking.state = state = TRANSITIONS[booking.state][change]
        # A connection that gets all that it asks for pays only for this test.
        if booking.shortfall or booking.cause or state is _INTERRUPTED:
            self.shortfalls.note(booking)

    def interrupt_for_walk(self, booking: Booking) -> None:
        """Most walks end at once, so this counts as a shortfall only if the walk has to wait."""
        booking.state = TRANSITIONS[booking.state][Change.INTERRUPT]

    def release_blocks(self, booking: Booking) -> None:
        self.ledger.release_blocks(booking.holding)
        booking.blocks_rung = None
        self.changed[booking] = None
        if booking.holder.account.pool.spares and ("spare_slabs", booking.holder) not in self.deadlines:
            self.set_deadline(("spare_slabs", booking.holder), SPARE_SLAB_SECONDS)

    def _note_release(self, account: HolderAccount, slab: Slab) -> None:
        if slab.fetched:
            self._released.setdefault(self._holder_of[account], []).append(slab.id)

    def _forget_changes(self) -> None:
        self.changed.clear()
        self.port_downs.clear()

    def store(self) -> None:
        """Ends every operation."""
        if self.changed or self.dead_rows or self.port_downs:
            self.flush()
        # A released slab's memory comes back only when its holder unmaps it.
        while self._released:
            holder, slabs = self._released.popitem()
            self.announce("slabs_released", holder, slabs=slabs)
