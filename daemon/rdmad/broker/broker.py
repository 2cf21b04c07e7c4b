"""The life of a connection. All of it is synchronous and reads time from a given clock, so tests can drive it."""

import errno
import itertools
from collections.abc import Callable

from rdmad.broker import health, sizing, spare_qps
from rdmad.broker.books import Books
from rdmad.broker.device_changes import DeviceChanges
from rdmad.broker.records import Booking, Client, Holder, Placement
from rdmad.broker.runs import Runs
from rdmad.broker.states import State
from rdmad.broker.walks import Walks
from rdmad.config.settings import Config
from rdmad.devices.placement import Hints, with_reach
from rdmad.devices.pool import DevicePool
from rdmad.diagnosis.classifier import refusal_of
from rdmad.policy.gids import Route
from rdmad.policy.ledger import Pinned
from rdmad.protocol.connections import Confirmation, RefusalReport, Request
from rdmad.protocol.errors import Conflict, Invalid, NotFound, Refused, Unavailable
from rdmad.protocol.reach import MAX_WRS_OPENED_TOGETHER, Openings, Reach
from rdmad.protocol.reasons import HALVING_REASONS, Reason, Refusal
from rdmad.protocol.usage import Pin, PinFailure, Reattachment
from rdmad.verbs.interface import Caps

MAX_DEADLINES_AT_ONCE = 256
MAX_PINS = 1_000_000
MAX_PINS_PER_HOLDER = 65_536


def _require_granted_depths(asked: Caps, real: Confirmation) -> None:
    for field, got, granted in (("send_wr", real.send_wr, asked.send_wr), ("recv_wr", real.recv_wr, asked.recv_wr)):
        if got is not None and got < granted:
            raise Invalid(f"{field}: {got} is less than the {granted} granted; refuse the offer instead", field=field)


class Broker:
    def __init__(self, config: Config, host_bytes: int, clock: Callable[[], float]) -> None:
        self.books = Books(config, host_bytes, clock)
        self.devices = DevicePool(config)
        self.on_exit: Callable[[Holder], None] = lambda holder: None
        self.on_client_end: list[Callable[[Client], object]] = []
        self.walks = Walks(self.books, self.devices)
        self.runs = Runs(self.books, self.devices)
        self.devices.observer = DeviceChanges(self.books, self.walks)

    def _finish(self) -> None:
        self.walks.admit()
        self.books.store()

    def open(
        self,
        holder: Holder,
        request: Request,
        route: Route | None = None,
        ttl_seconds: float | None = None,
        client: Client | None = None,
        reach: Reach | None = None,
    ) -> Booking:
        """While `booking.walk` is set, the booking waits for admission. The same holds for `refuse` and `retry`."""
        wants = self.books.wants_of(request)
        booking = self.books.add_booking(holder, wants, self._hints(holder, route, reach), ttl_seconds)
        booking.client = client
        self._set_lease(booking)
        self.walks.start(booking)
        self._finish()
        return booking

    def open_many(
        self, holder: Holder, wanted: Openings, route: Route | None = None, client: Client | None = None
    ) -> list[Booking]:
        """They are stored in one write. None waits for admission. The list ends with the first that is refused."""
        wants, hints = self.books.wants_of(wanted.request), self._hints(holder, route, wanted.request.reach)
        if (wrs := wanted.count * (wants.send_wr + wants.recv_wr)) > MAX_WRS_OPENED_TOGETHER:
            raise Invalid(
                f"count: the queues come to {wrs} work requests, and one call takes {MAX_WRS_OPENED_TOGETHER}"
            )
        bookings: list[Booking] = []
        try:
            for _ in range(wanted.count):
                bookings.append(booking := self.books.add_booking(holder, wants, hints, None))
                booking.client = client
                self.walks.start(booking)
                if not booking.is_grant:
                    break
        except Unavailable:
            self.take_back(bookings)
            raise
        self._finish()
        return bookings

    def take_back(self, bookings: list[Booking]) -> None:
        """Closes those that were granted, when their holder will not hear of them."""
        for booking in bookings:
            if booking.is_grant:
                self._close(booking)
        self._finish()

    def _hints(self, holder: Holder, route: Route | None, reach: Reach | None) -> Hints:
        return with_reach(Hints(route, holder.facts.numa_node), reach, self.devices)

    def open_spare_qps(
        self, client: Client, request: Request, route: Route | None = None, reach: Reach | None = None
    ) -> list[Booking]:
        wants, hints = self.books.wants_of(request), self._hints(client.holder, route, reach)
        spares = spare_qps.top_up(self.books, self.walks, client, wants, hints)
        self._finish()
        return spares

    def take_spare_qp(
        self, spare: Booking, real: Confirmation, route: Route | None = None, reach: Reach | None = None
    ) -> None:
        if spare.placement:
            _require_granted_depths(sizing.quote_of(spare.wants, spare.placement).caps, real)
        spare_qps.offer(self.books, self.walks, spare, self._hints(spare.holder, route, reach))
        self.confirm(spare, real)

    def _revoke_spare_qps_of(self, holder: Holder) -> None:
        self.books.revoke_spare_qps(lambda spare: spare.holder is holder)

    def renew(self, booking: Booking, ttl_seconds: float | None) -> None:
        booking.ttl_seconds = ttl_seconds or booking.ttl_seconds
        self._set_lease(booking)
        self.books.changed[booking] = None
        self._finish()

    def _set_lease(self, booking: Booking) -> None:
        if booking.ttl_seconds:
            self.books.set_deadline(("lease", booking), booking.ttl_seconds)

    def confirm(self, booking: Booking, real: Confirmation) -> None:
        placement = booking.placement
        if not placement or booking.state is State.INTERRUPTED:
            raise Conflict("the connection has no offer to confirm; retry it for a new one")
        asked = sizing.quote_of(booking.wants, placement).caps
        _require_granted_depths(asked, real)
        # A driver may write back less inline data than was asked. What it wrote back holds.
        inline = placement.inline if real.inline is None else min(placement.inline, real.inline)
        written_back = asked._replace(send_wr=real.send_wr or 0, recv_wr=real.recv_wr or 0)
        if inline < booking.wants.min_inline:
            refusal: Refusal | None = Refusal(Reason.INLINE_UNSUPPORTED, f"the QP takes only {inline} inline bytes")
        else:
            refusal = self.books.ledger.raise_price(
                booking.holding,
                placement.booked.device.profile.queue_bytes(asked, written_back),
                last_rung=sizing.is_last_rung(self.books, placement.rung),
            )
        if refusal:
            self._go_on(booking, placement, refusal, final=False)
        else:
            placement.inline = inline
            self.walks.activate(booking, placement)
        self._finish()

    def refuse(self, booking: Booking, report: RefusalReport) -> None:
        self._require_no_walk(booking)
        placement = booking.placement
        refusal = self._interpret(booking, report)
        lost_path = booking.state is not State.OFFERED and refusal.reason not in (
            *HALVING_REASONS,
            Reason.PEER_DECLINED,
        )
        if report.keep_blocks is not None:
            booking.keeps_blocks = report.keep_blocks
        elif booking.state is not State.OFFERED:
            booking.keeps_blocks = lost_path
        if not placement:
            # It has left RDMA already. The holder now says that no QP lies over its blocks.
            if not booking.keeps_blocks:
                self.books.release_blocks(booking)
        elif (
            booking.state is State.OFFERED
            and report.errno == errno.EINVAL
            and not (report.final or report.reason)
            and (narrower := sizing.with_less_inline(booking, placement))
        ):
            self._release_for_walk(booking)
            self.walks.start(booking, narrower)
        else:
            if lost_path:
                booking.cause = None
            self._go_on(booking, placement, refusal, final=report.final or refusal.reason == Reason.PEER_DECLINED)
        self._finish()

    def _interpret(self, booking: Booking, report: RefusalReport) -> Refusal:
        if booking.state is State.INTERRUPTED and booking.placement:
            return Refusal(Reason.PORT_DOWN, f"port {booking.placement.port} went down")
        if report.reason:
            return Refusal(report.reason, report.detail or f"the holder reported {report.reason}")
        if report.errno is None:
            if booking.state is State.OFFERED:
                return Refusal(Reason.NO_MEMORY, report.detail or "the holder refused the offer, and gave no cause")
            return Refusal(Reason.DEVICE_ERROR, report.detail or "the holder left RDMA, and gave no cause")
        facts = booking.holder.facts
        return refusal_of(report.errno, report.stage or "create_qp", facts.pinned_bytes, facts.memlock_bytes)

    def _release_for_walk(self, booking: Booking) -> None:
        """Gives up the QP but not the setup slot, which the next rung needs."""
        self.books.deadlines.cancel(("offer", booking))
        self.books.unplace(booking)
        if not booking.keeps_blocks:
            self.books.release_blocks(booking)
        self.books.interrupt_for_walk(booking)

    def _go_on(self, booking: Booking, placement: Placement, refusal: Refusal, *, final: bool) -> None:
        self.books.revoke_spare_qps_for(booking.holder, refusal.reason)
        self._release_for_walk(booking)
        if final:
            booking.cause = None
        lower = self.walks.step_down(booking, placement, refusal)
        if final:
            self.walks.leave_gate(booking, placement.booked)
            self.walks.leave_rdma(booking, booking.cause or refusal)
        else:
            self.walks.start(booking, lower)

    def retry(
        self, booking: Booking, route: Route | None = None, avoid: tuple[str, ...] = (), reach: Reach | None = None
    ) -> None:
        self._require_no_walk(booking)
        before = booking.placement.booked.device if booking.placement else None
        if booking.holding.runs and not before:
            slab, _, _ = booking.holding.runs[0]
            before = next((each for each in self.devices.by_id.values() if each.account in slab.registered_on), None)
        hints = Hints(route or booking.hints.route, booking.hints.numa_node, before, avoid)
        booking.hints = with_reach(hints, reach, self.devices)
        booking.keeps_blocks = bool(booking.holding.runs)
        self.walks.give_up_placement(booking)
        self._release_for_walk(booking)
        booking.steps = ()
        if not booking.on_tcp:
            booking.cause = None
        self.walks.start(booking)
        self._finish()

    @staticmethod
    def _require_no_walk(booking: Booking) -> None:
        if booking.walk:
            raise Conflict("the connection is waiting for a setup slot")

    def close(self, booking: Booking) -> None:
        self._close(booking)
        self._finish()

    def _close(self, booking: Booking) -> None:
        if booking.walk and booking.walk.placement:
            self.walks.leave_gate(booking, booking.walk.placement.booked)
        self.walks.give_up_placement(booking)
        booking.cause = None
        self.books.remove_booking(booking)
        self.walks.end_walk(booking)

    def holder_exited(self, holder: Holder) -> None:
        connections = holder.connections
        if holder.run:
            self.runs.end(holder.run)
        for booking in list(holder.bookings):
            self._close(booking)
        for client in list(holder.clients.values()):
            self._forget_client(client)
        self.books.remove_holder(holder)
        self.on_exit(holder)
        self.books.announce("holder_exited", holder, connections=connections)
        self._finish()

    def end_client(self, client: Client) -> None:
        holder, ledger = client.holder, self.books.ledger
        self.books.revoke_spare_qps(lambda spare: spare.client is client)
        for booking in [booking for booking in holder.bookings if booking.client is client]:
            self._close(booking)
        for pin_id in [pin_id for pin_id, pin in holder.account.pins.items() if pin.client is client]:
            ledger.unpin(holder.account, pin_id)
        ledger.release_spare_slabs(holder.account)
        self._forget_client(client)
        self._finish()

    def _forget_client(self, client: Client) -> None:
        del client.holder.clients[client.id]
        for listener in self.on_client_end:
            listener(client)

    def reattach(self, holder: Holder, held: Reattachment, client: Client | None = None) -> None:
        # It may never have heard of some.
        self.books.revoke_spare_qps(lambda spare: spare.client is client)
        for connection_id in held.connections:
            if (booking := self.books.bookings.get(connection_id)) and booking.holder is holder and booking.is_grant:
                booking.is_unclaimed = False
                if client and not booking.client:
                    booking.client = client
                    self.books.changed[booking] = None
        for pin in held.pins:
            if (device := self.devices.by_id.get(pin.device_id)) and not self._why_no_pin(holder):
                self.books.ledger.add_pin(holder.account, pin.id, Pinned(device.account, pin.size_bytes, client))
        if held.last:
            for booking in [each for each in holder.bookings if each.is_unclaimed and each.client is client]:
                self._close(booking)
        self._finish()

    def _why_no_pin(self, holder: Holder) -> str | None:
        if len(holder.account.pins) >= MAX_PINS_PER_HOLDER:
            return f"the holder has {MAX_PINS_PER_HOLDER} registrations already"
        return self.books.ledger.pins.why_no_room(holder.account.owner, MAX_PINS, "registrations")

    def pin(self, holder: Holder, pin: Pin, client: Client | None = None) -> None:
        device = self.devices.by_id.get(pin.device_id)
        if not device:
            raise NotFound(f"there is no device with the id {pin.device_id}")
        if why := self._why_no_pin(holder):
            raise Unavailable(why)
        ledger, wanted = self.books.ledger, Pinned(device.account, pin.size_bytes, client)
        limit_bytes = sizing.memlock_of(holder, device)
        refusal = ledger.pin(holder.account, pin.id, wanted, limit_bytes)
        if refusal and (self.books.revoke_spare_qps_for(holder, refusal.reason) or holder.account.pool.spares):
            ledger.release_spare_slabs(holder.account)
            refusal = ledger.pin(holder.account, pin.id, wanted, limit_bytes)
            self._finish()
        if refusal:
            refusal = refusal._replace(detail=f"registering on {device.name} {refusal.detail}")
            self._note_pin_refusal(holder, refusal)
            raise Refused(refusal.detail, reason=refusal.reason)

    def pin_failed(self, holder: Holder, failure: PinFailure) -> Refusal:
        facts = holder.facts
        refusal = refusal_of(failure.errno, "register", facts.pinned_bytes, facts.memlock_bytes, failure.size_bytes)
        self._note_pin_refusal(holder, refusal)
        return refusal

    def _note_pin_refusal(self, holder: Holder, refusal: Refusal) -> None:
        self.books.pins_refused[refusal.reason] += 1
        holder.pins_refused += 1
        holder.last_pin_refusal = refusal

    def run_deadlines(self) -> None:
        """Acts on some of what is due. `books.deadlines.earliest()` says when to call it again."""
        for due in itertools.islice(self.books.deadlines.pop_due(self.books.clock()), MAX_DEADLINES_AT_ONCE):
            match due:
                case ("lease", Booking() as booking):
                    self.books.announce("lease_expired", booking.holder, connection=booking.id)
                    self._close(booking)
                case ("offer", Booking() as booking):
                    self._lapse(booking)
                case ("wait", Booking() as booking):
                    self.walks.stop_waiting(booking)
                case ("spare_qp", Booking() as booking):
                    self._revoke_spare_qps_of(booking.holder)
                case ("spare_slabs", Holder() as holder):
                    self.books.ledger.release_spare_slabs(holder.account)
                case ("rest", booked):
                    health.check(self.books, booked)
                case ("admit", booked):
                    self.walks.admit(booked)
        self._finish()

    def _lapse(self, booking: Booking) -> None:
        client_id = booking.client.id if booking.client else None
        self.books.announce("offer_lapsed", booking.holder, connection=booking.id, client=client_id)
        seconds = self.books.config.admission.offer_seconds
        self.walks.evict(booking, Refusal(Reason.OFFER_LAPSED, f"the offer was not confirmed within {seconds:g} s"))
