"""The real broker over simulated devices, on a clock that the test moves."""

import tomllib
from collections import Counter

from pydantic_core import to_json

from rdmad.api import views
from rdmad.broker.broker import Broker
from rdmad.config.settings import Config
from rdmad.devices.simulated import Simulator
from rdmad.protocol.connections import SLAB_BYTES, Confirmation, Grant, RefusalReport, Request
from rdmad.protocol.devices import Fault

HOST_BYTES = 64 << 30


class Bench:
    def __init__(self, config=""):
        self.now = 0.0
        self.config = Config.model_validate(tomllib.loads(config))
        self.broker = Broker(self.config, HOST_BYTES, lambda: self.now)
        self.books = self.broker.books
        self.simulator = Simulator(self.broker.devices, self.config.simulate.device, HOST_BYTES)
        self.events = []
        self.books.events.taps.append(self.events.append)

    def holder(self, name, uid=0):
        """A number stands for a process, and a string for an HTTP holder."""
        return self.books.holder(name) if isinstance(name, str) else self.books.holder(f"pid:{name}", name, uid)

    def open(self, holder="http", route=None, ttl_seconds=None, **request):
        return self.broker.open(self.holder(holder), Request(**request), route, ttl_seconds)

    def confirm(self, booking, **real):
        self.broker.confirm(booking, Confirmation(id=booking.id, **real))

    def refuse(self, booking, **report):
        self.broker.refuse(booking, RefusalReport(id=booking.id, **report))

    def fault(self, name, kind, **fields):
        self.simulator.inject(Fault(name=name, kind=kind, **fields))

    def advance(self, seconds):
        self.now += seconds
        while (due := self.books.deadlines.earliest()) is not None and due <= self.now:
            self.broker.run_deadlines()

    @staticmethod
    def show(booking):
        """The daemon sends these fields unchecked, so they must be just what the model would give."""
        fields = views.grant(booking)
        grant = Grant.model_validate(fields)
        assert to_json(fields) == to_json(grant)
        return grant

    def audit(self, *, within_limits=True):
        """Adds everything up afresh from the connections, and compares that with the running totals."""
        books, ledger = self.books, self.books.ledger
        placed = [booking for booking in books.bookings.values() if booking.placement]
        with_qps = [booking for booking in placed if booking.state != "reported"]
        assert list(books.spare_qps.values()) == [booking for booking in placed if booking.state == "spare"]
        assert ledger.queues.used_bytes == sum(booking.holding.price.queue_bytes for booking in with_qps)
        assert not within_limits or all(each.used_bytes <= each.limit_bytes for each in (ledger.queues, ledger.slabs))
        assert books.tcp_connections == sum(booking.on_tcp for booking in books.bookings.values())
        slabs = [slab for holder in books.holders.values() for slab in holder.account.pool.slabs.values()]
        assert ledger.slabs.used_bytes == len(slabs) * SLAB_BYTES
        assert ledger.registrations == sum(len(slab.registered_on) for slab in slabs)
        self._audit_blocks(slabs)
        for booking in books.bookings.values():
            assert bool(booking.placement) == bool(booking.holding.price)
            assert booking.walk or booking.is_listed or booking.state == "spare", "a connection is unseen"
            assert not (booking.on_tcp and (booking.placement or not booking.wants.fallback or not booking.cause))
            if booking.placement and booking.wants.pooled:
                assert sum(count for _, _, count in booking.holding.runs) >= sum(booking.placement.rung)
        for booked in books.devices.values():
            account = booked.device.account
            assert account.qps == sum(each.placement.booked is booked for each in with_qps) <= account.max_qp
            assert account.mrs <= account.max_mr
            assert booked.gate.in_flight == {booking for booking in booked.bookings if booking.state == "offered"}
            assert len(booked.gate.in_flight) <= booked.gate.slots
        assert sum(len(booked.bookings) for booked in books.devices.values()) == len(placed) - len(books.spare_qps)
        rings = Counter()
        for booking in placed:
            rings[booking.holder] += booking.holding.price.locked_bytes
        for holder in books.holders.values():
            registered = sum(len(slab.registered_on) for slab in holder.account.pool.slabs.values()) * SLAB_BYTES
            assert holder.account.locked_bytes == registered + rings[holder] + holder.account.pinned_bytes

    def _audit_blocks(self, slabs):
        spans = {slab: list(slab.free_runs) for slab in slabs}
        used = Counter()
        for booking in self.books.bookings.values():
            for slab, first, count in booking.holding.runs:
                assert booking.holder.account.pool.slabs[slab.id] is slab
                spans[slab].append((first, count))
                used[booking.holder] += count * slab.block_size
        for slab, parts in spans.items():
            end = 0
            for first, count in sorted(parts):
                assert first == end, "a block has two owners, or none"
                end += count
            assert end * slab.block_size == SLAB_BYTES
        assert self.books.ledger.block_bytes == used.total()
        assert all(holder.account.pool.used_bytes == used[holder] for holder in self.books.holders.values())

    def assert_empty(self):
        self.audit()
        books, ledger = self.books, self.books.ledger
        assert not (books.bookings or books.spare_qps or ledger.pins.total)
        assert not books.holders
        assert (ledger.queues.used_bytes, ledger.slabs.used_bytes, ledger.block_bytes, ledger.registrations) == (
            0,
            0,
            0,
            0,
        )
        for booked in books.devices.values():
            account = booked.device.account
            assert (account.qps, account.mrs, account.work_requests, account.queue_bytes, booked.gate.waiting) == (
                0,
            ) * 5
