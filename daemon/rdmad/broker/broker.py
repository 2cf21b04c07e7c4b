"""The life of a connection. All of it is synchronous and reads time from a given clock, so tests can drive it."""

import errno
import itertools
from collections.abc import Callable

from rdmad.broker import health, sizing
from rdmad.broker.books import Books
from rdmad.broker.device_changes import DeviceChanges
from rdmad.broker.records import Holder, Record, Seat
from rdmad.broker.walks import Walks
from rdmad.devices.placement import Hints
from rdmad.devices.pool import DevicePool
from rdmad.policy.config import Config
from rdmad.policy.gids import Route
from rdmad.policy.ladder import classify_report
from rdmad.protocol.connections import Confirmation, RefusalReport, Request
from rdmad.protocol.errors import Conflict, Invalid, NotFound, Refused, Unavailable
from rdmad.protocol.events import Event
from rdmad.protocol.reasons import HALVING_REASONS, Reason, Refusal
from rdmad.protocol.usage import Pin, Reattachment

MAX_DEADLINES_AT_ONCE = 256
MAX_PINS_PER_HOLDER = 65_536


class Broker:
    def __init__(self, config: Config, host_bytes: int, clock: Callable[[], float]) -> None:
        self.books = Books(config, host_bytes, clock)
        self.devices = DevicePool(config)
        self.on_exit: Callable[[Holder], None] = lambda holder: None
        self.walks = Walks(self.books, self.devices)
        self.devices.observer = DeviceChanges(self.books, self.walks)

    def _finish(self) -> None:
        self.walks.admit()
        self.books.store()

    def open(
        self, holder: Holder, request: Request, route: Route | None = None, ttl_seconds: float | None = None
    ) -> Record:
        """While `record.walk` is set, the record waits for admission. The same holds for `refuse` and `retry`."""
        wants = self.books.wants_of(request)
        record = self.books.add_record(holder, wants, Hints(route, holder.facts.numa_node), ttl_seconds)
        self._set_lease(record)
        self.walks.start(record)
        self._finish()
        return record

    def renew(self, record: Record, ttl_seconds: float | None) -> None:
        record.ttl_seconds = ttl_seconds or record.ttl_seconds
        self._set_lease(record)
        self.books.changed[record] = None
        self._finish()

    def _set_lease(self, record: Record) -> None:
        if record.ttl_seconds:
            self.books.set_deadline(("lease", record), record.ttl_seconds)

    def confirm(self, record: Record, real: Confirmation) -> None:
        seat = record.seat
        if not seat or record.state == "interrupted":
            raise Conflict("the connection has no offer to confirm; retry it for a new one")
        asked = sizing.quote_of(record.wants, seat).caps
        for field, got, granted in (("send_wr", real.send_wr, asked.send_wr), ("recv_wr", real.recv_wr, asked.recv_wr)):
            if got is not None and got < granted:
                raise Invalid(
                    f"{field}: {got} is less than the {granted} granted; refuse the offer instead", field=field
                )
        # A driver may write back less inline data than was asked. What it wrote back holds.
        inline = seat.inline if real.inline is None else min(seat.inline, real.inline)
        written_back = asked._replace(send_wr=real.send_wr or 0, recv_wr=real.recv_wr or 0)
        if inline < record.wants.min_inline:
            refusal: Refusal | None = Refusal(Reason.INLINE_UNSUPPORTED, f"the QP takes only {inline} inline bytes")
        else:
            refusal = self.books.ledger.raise_price(
                record.holding,
                seat.post.device.profile.queue_bytes(asked, written_back),
                last_rung=sizing.is_last_rung(self.books, seat.rung),
            )
        if refusal:
            self._go_on(record, seat, refusal, final=False)
        else:
            seat.inline = inline
            self.walks.activate(record, seat)
        self._finish()

    def refuse(self, record: Record, report: RefusalReport) -> None:
        self._require_no_walk(record)
        seat = record.seat
        refusal = self._interpret(record, report)
        lost_path = record.state != "offered" and refusal.reason not in (*HALVING_REASONS, Reason.PEER_DECLINED)
        if report.keep_blocks is not None:
            record.keeps_blocks = report.keep_blocks
        elif record.state != "offered":
            record.keeps_blocks = lost_path
        if not seat:
            # It has left RDMA already. The holder now says that no QP lies over its blocks.
            if not record.keeps_blocks:
                self.books.release_blocks(record)
        elif (
            record.state == "offered"
            and report.errno == errno.EINVAL
            and not (report.final or report.reason)
            and (narrower := sizing.with_less_inline(record, seat))
        ):
            self._release_for_walk(record)
            self.walks.start(record, narrower)
        else:
            if lost_path:
                record.cause = None
            self._go_on(record, seat, refusal, final=report.final or refusal.reason == Reason.PEER_DECLINED)
        self._finish()

    def _interpret(self, record: Record, report: RefusalReport) -> Refusal:
        if record.state == "interrupted" and record.seat:
            return Refusal(Reason.PORT_DOWN, f"port {record.seat.port} went down")
        if report.reason:
            return Refusal(report.reason, report.detail or f"the holder reported {report.reason}")
        if report.errno is None:
            if record.state == "offered":
                return Refusal(Reason.NO_MEMORY, report.detail or "the holder refused the offer, and gave no cause")
            return Refusal(Reason.DEVICE_ERROR, report.detail or "the holder left RDMA, and gave no cause")
        facts = record.holder.facts
        return classify_report(report.errno, report.stage or "create_qp", facts.pinned_bytes, facts.memlock_bytes)

    def _release_for_walk(self, record: Record) -> None:
        """Gives up the QP but not the setup slot, which the next rung needs."""
        self.books.deadlines.cancel(("offer", record))
        self.books.unseat(record)
        if not record.keeps_blocks:
            self.books.release_blocks(record)
        if not record.on_tcp:
            record.state = "interrupted"

    def _go_on(self, record: Record, seat: Seat, refusal: Refusal, *, final: bool) -> None:
        self._release_for_walk(record)
        if final:
            record.cause = None
        lower = self.walks.step_down(record, seat, refusal)
        if final:
            self.walks.leave_gate(record, seat.post)
            self.walks.leave_rdma(record, record.cause or refusal)
        else:
            self.walks.start(record, lower)

    def retry(self, record: Record, route: Route | None = None, avoid: tuple[str, ...] = ()) -> None:
        self._require_no_walk(record)
        before = record.seat.post.device if record.seat else None
        if record.holding.runs and not before:
            slab, _, _ = record.holding.runs[0]
            before = next((each for each in self.devices.by_id.values() if each.account in slab.registered_on), None)
        record.hints = Hints(route or record.hints.route, record.hints.numa_node, before, avoid)
        record.keeps_blocks = bool(record.holding.runs)
        self.walks.give_up_seat(record)
        self._release_for_walk(record)
        record.steps = ()
        if not record.on_tcp:
            record.cause = None
        self.walks.start(record)
        self._finish()

    @staticmethod
    def _require_no_walk(record: Record) -> None:
        if record.walk:
            raise Conflict("the connection is waiting for a setup slot")

    def close(self, record: Record) -> None:
        self._close(record)
        self._finish()

    def _close(self, record: Record) -> None:
        if record.walk and record.walk.seat:
            self.walks.leave_gate(record, record.walk.seat.post)
        self.walks.give_up_seat(record)
        record.cause = None
        self.books.remove_record(record)
        self.walks.end_walk(record)

    def holder_exited(self, holder: Holder) -> None:
        connections = len(holder.records)
        for record in list(holder.records):
            self._close(record)
        self.books.remove_holder(holder)
        self.on_exit(holder)
        self.books.events.publish(Event(kind="holder_exited", holder=holder.name, connections=connections))
        self._finish()

    def reattach(self, holder: Holder, held: Reattachment) -> None:
        for connection_id in held.connections:
            if (record := self.books.records.get(connection_id)) and record.holder is holder:
                record.is_unclaimed = False
        for pin in held.pins[: MAX_PINS_PER_HOLDER - len(holder.account.pins)]:
            if device := self.devices.by_id.get(pin.device_id):
                self.books.ledger.add_pin(holder.account, pin.id, device.account, pin.size_bytes)
        if held.last:
            for record in [record for record in holder.records if record.is_unclaimed]:
                self._close(record)
        self._finish()

    def pin(self, holder: Holder, pin: Pin) -> None:
        device = self.devices.by_id.get(pin.device_id)
        if not device:
            raise NotFound(f"there is no device with the id {pin.device_id}")
        if len(holder.account.pins) >= MAX_PINS_PER_HOLDER:
            raise Unavailable(f"the holder has {MAX_PINS_PER_HOLDER} registrations already")
        limit_bytes = sizing.memlock_of(holder, device)
        if refusal := self.books.ledger.pin(holder.account, pin.id, device.account, pin.size_bytes, limit_bytes):
            raise Refused(f"registering on {device.name} {refusal.detail}", reason=refusal.reason)

    def run_deadlines(self) -> None:
        """Acts on some of what is due. `books.deadlines.earliest()` says when to call it again."""
        for due in itertools.islice(self.books.deadlines.pop_due(self.books.clock()), MAX_DEADLINES_AT_ONCE):
            match due:
                case ("lease", Record() as record):
                    self.books.events.publish(
                        Event(kind="lease_expired", holder=record.holder.name, connection=record.id)
                    )
                    self._close(record)
                case ("offer", Record() as record):
                    self._lapse(record)
                case ("wait", Record() as record):
                    self.walks.stop_waiting(record)
                case ("spares", Holder() as holder):
                    self.books.ledger.release_spares(holder.account)
                case ("rest", post):
                    health.check(self.books, post)
                case ("admit", post):
                    self.walks.admit(post)
        self._finish()

    def _lapse(self, record: Record) -> None:
        self.books.events.publish(Event(kind="offer_lapsed", holder=record.holder.name, connection=record.id))
        seconds = self.books.config.admission.offer_seconds
        self.walks.evict(record, Refusal(Reason.OFFER_LAPSED, f"the offer was not confirmed within {seconds:g} s"))
