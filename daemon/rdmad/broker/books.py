"""The broker's tables, and the few changes that keep them in step with the ledger."""

import secrets
from collections import Counter
from collections.abc import Callable
from typing import Literal

from rdmad.broker.events import Events
from rdmad.broker.records import Holder, Post, Record, Seat, Wants, wants_filler
from rdmad.devices.placement import Hints
from rdmad.host.database import PortDowns
from rdmad.host.process import Facts
from rdmad.policy.config import Config
from rdmad.policy.deadlines import Deadlines
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import HolderAccount, Holding, Ledger
from rdmad.policy.pool import Slab
from rdmad.policy.quotas import Identity, Quota
from rdmad.protocol.errors import Unavailable
from rdmad.protocol.events import Event

MAX_CONNECTIONS = 1_000_000
MAX_HOLDERS = 65_536
SPARE_SLAB_SECONDS = 5

Due = (
    tuple[Literal["lease", "offer", "wait"], Record]
    | tuple[Literal["spares"], Holder]
    | tuple[Literal["rest", "admit"], Post]
    | tuple[Literal["store"], None]
)


class Books:
    def __init__(self, config: Config, host_bytes: int, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.host_bytes = host_bytes
        self.holders: dict[str, Holder] = {}
        self.records: dict[str, Record] = {}
        self.posts: dict[str, Post] = {}
        self.tcp_connections = 0
        self.fallbacks: Counter[str] = Counter()
        self.sizing_steps: Counter[tuple[str, str]] = Counter()
        self.events = Events()
        self.deadlines: Deadlines[Due] = Deadlines()
        self.on_deadline: Callable[[float], None] = lambda due: None
        self.last_serial = 0
        # What is yet to be stored. `flush` writes it, if there is a database.
        self.changed: dict[Record, None] = {}
        self.dead_rows: list[tuple[int]] = []
        self.port_downs: PortDowns = {}
        self.flush: Callable[[], None] = self._forget_changes
        self.storage_failure: str | None = None
        # Random for each run, so that no id is ever used twice.
        self._run = secrets.token_hex(5)
        self._holder_of: dict[HolderAccount, Holder] = {}
        self._released: dict[Holder, list[str]] = {}
        self.ledger = Ledger(lambda: f"{self._run}-s{self.next_serial()}", self._note_release)
        self.reconfigure(config)

    def next_serial(self) -> int:
        self.last_serial += 1
        return self.last_serial

    def reconfigure(self, config: Config) -> None:
        """A lowered limit takes nothing from anybody. It only refuses more."""
        self.config = config
        self.wants_of = wants_filler(config.sizing)
        self.floor = Rung(config.sizing.min_send_wr, config.sizing.min_recv_wr)
        self.ledger.queues.limit_bytes = config.sizing.queue_memory.of(self.host_bytes)
        self.ledger.slabs.limit_bytes = config.pool.limit.of(self.host_bytes)
        self.quotas = [Quota.of(each, self.host_bytes) for each in config.quota]
        for holder in self.holders.values():
            holder.account.set_quotas(self.quotas_of(holder))
        for post in self.posts.values():
            post.gate.slots = config.admission.setups_per_device
            self.set_deadline(("admit", post), 0)

    def new_id(self) -> tuple[int, str]:
        serial = self.next_serial()
        return serial, f"{self._run}-{serial}"

    def set_deadline(self, what: Due, after_seconds: float) -> None:
        due = self.clock() + after_seconds
        self.deadlines.set(what, due)
        self.on_deadline(due)

    def holder(self, name: str, pid: int | None = None, uid: int | None = None) -> Holder:
        if name not in self.holders:
            if len(self.holders) >= MAX_HOLDERS:
                raise Unavailable(f"there are {MAX_HOLDERS} holders already")
            holder = self.holders[name] = Holder(self.next_serial(), name, pid, uid)
            self._holder_of[holder.account] = holder
            holder.account.set_quotas(self.quotas_of(holder))
        return self.holders[name]

    def quotas_of(self, holder: Holder) -> tuple[Quota, ...]:
        who = Identity(holder.name if holder.pid is None else None, holder.uid, holder.facts.user, holder.facts.cgroup)
        return tuple(quota for quota in self.quotas if quota.matches(who))

    def learn(self, holder: Holder, facts: Facts) -> None:
        """A process may have moved to another cgroup, or dropped its privileges."""
        holder.facts = facts
        holder.uid = holder.uid if facts.uid is None else facts.uid
        holder.account.set_quotas(self.quotas_of(holder))

    def remove_holder(self, holder: Holder) -> None:
        """It must have no connections left."""
        self.deadlines.cancel(("spares", holder))
        self.ledger.release_spares(holder.account)
        for pin_id in list(holder.account.pins):
            self.ledger.unpin(holder.account, pin_id)
        self._released.pop(holder, None)
        del self.holders[holder.name], self._holder_of[holder.account]

    def add_record(self, holder: Holder, wants: Wants, hints: Hints, ttl_seconds: float | None) -> Record:
        if len(self.records) >= MAX_CONNECTIONS:
            self.forget_if_idle(holder)
            raise Unavailable(f"there are {MAX_CONNECTIONS} connections already")
        serial, record_id = self.new_id()
        record = Record(serial, record_id, holder, wants, hints, Holding(holder.account), ttl_seconds)
        self.enter(record)
        return record

    def enter(self, record: Record) -> None:
        holder = record.holder
        self.records[record.id] = record
        holder.records[record] = None
        if len(holder.records) > holder.peak_connections:
            holder.peak_connections = len(holder.records)

    def remove_record(self, record: Record) -> None:
        self.unseat(record)
        self.release_blocks(record)
        self.set_on_tcp(record, False)
        self.deadlines.cancel(("lease", record))
        record.state = None
        del self.records[record.id], record.holder.records[record]
        self.forget_if_idle(record.holder)

    def forget_if_idle(self, holder: Holder) -> None:
        if holder.pid is None and not holder.holds_something:
            self.remove_holder(holder)

    def seat(self, record: Record, seat: Seat) -> None:
        record.seat = seat
        seat.post.records[record] = None
        holder = record.holder
        if holder.account.locked_bytes > holder.peak_locked_bytes:
            holder.peak_locked_bytes = holder.account.locked_bytes
        self.set_on_tcp(record, False)

    def unseat(self, record: Record) -> None:
        self.changed[record] = None
        if record.seat:
            del record.seat.post.records[record]
            self.ledger.release_qp(record.holding)
            record.seat = None

    def set_on_tcp(self, record: Record, on_tcp: bool) -> None:
        self.tcp_connections += on_tcp - record.on_tcp
        record.on_tcp = on_tcp
        self.changed[record] = None

    def release_blocks(self, record: Record) -> None:
        self.ledger.release_blocks(record.holding)
        record.blocks_rung = None
        self.changed[record] = None
        if record.holder.account.pool.spares and ("spares", record.holder) not in self.deadlines:
            self.set_deadline(("spares", record.holder), SPARE_SLAB_SECONDS)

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
            self.events.publish(Event(kind="slabs_released", holder=holder.name, slabs=slabs))
