"""Walks a connection down the ladder and across the devices, through admission, to a grant or to TCP."""

from dataclasses import replace

from rdmad.broker import health
from rdmad.broker.books import Books
from rdmad.broker.records import Post, Record, Seat, Step, Walk
from rdmad.broker.sizing import try_rung
from rdmad.devices.device import Device
from rdmad.devices.placement import best_port
from rdmad.devices.pool import DevicePool
from rdmad.policy.gids import choose_gid
from rdmad.policy.ladder import Rung
from rdmad.protocol.devices import Port
from rdmad.protocol.events import Event
from rdmad.protocol.reasons import HALVING_REASONS, Reason, Refusal

# So that a long queue on a port that has just failed cannot hold the event loop.
MAX_ADMITTED_AT_ONCE = 128
# These rule out one port. Any other refusal rules out the whole device.
PORT_REASONS = (Reason.PORT_DOWN, Reason.PATH_FAILED)


def _first_rung(record: Record) -> Rung:
    """A connection that kept its blocks asks for no more than they hold."""
    return record.blocks_rung or record.wants.rung


def _not_tried(candidates: list[tuple[Device, Port]], steps: tuple[Step, ...]) -> list[tuple[Device, Port]]:
    tried = {(step.device, step.port if step.reason in PORT_REASONS else None) for step in steps}
    return [
        (device, port) for device, port in candidates if not tried & {(device.name, None), (device.name, port.number)}
    ]


def note_refusal(record: Record, seat: Seat, refusal: Refusal) -> Seat | None:
    """Returns the next rung on the same port, if the ladder goes on."""
    device = seat.post.device
    record.steps += (Step(device.name, seat.port, seat.rung, refusal.reason),)
    if not record.cause or record.steps[0].device == device.name:
        record.cause = Refusal(refusal.reason, f"{seat.rung} on {device.name}: {refusal.detail}")
    if refusal.reason in HALVING_REASONS and (lower := seat.rung.halved(record.wants.floor)):
        return replace(seat, rung=lower, inline=min(record.wants.inline, device.probed.max_inline))
    return None


class Walks:
    def __init__(self, books: Books, devices: DevicePool) -> None:
        self._books = books
        self._devices = devices
        self._freed_gates: dict[Post, None] = {}

    def start(self, record: Record, seat: Seat | None = None) -> None:
        """Goes on from `seat`, or from the best device not yet tried."""
        record.walk = Walk(seat)
        self.advance(record, record.walk)

    def advance(self, record: Record, walk: Walk) -> None:
        while seat := walk.seat or self.next_seat(record):
            walk.seat = seat
            outcome = self._why_closed(seat)
            if not outcome and record.wants.will_confirm and not seat.post.gate.enter(record):
                if walk.wait_until is None:
                    walk.wait_until = self._books.clock() + self._books.config.admission.wait_seconds
                patience = walk.wait_until - self._books.clock()
                if patience > 0 and seat.post.gate.wait(record.holder, record):
                    self._books.set_deadline(("wait", record), patience)
                    return
                outcome = Refusal(Reason.BUSY, f"all {seat.post.gate.slots} setup slots stayed taken")
            result = outcome or try_rung(self._books, record, seat, take=True)
            if isinstance(result, Seat):
                self._grant(record, result)
                return
            walk.seat = self.step_down(record, seat, result)
        self.leave_rdma(record, record.cause if record.steps and record.cause else self.why_no_port(record))

    def _is_wanted(self, record: Record, device: Device) -> bool:
        return record.wants.device in (None, device.name) and not self._devices.why_unusable(device)

    def next_seat(self, record: Record) -> Seat | None:
        candidates: list[tuple[Device, Port]] = []
        for post in self._books.posts.values():
            if not post.rests and self._is_wanted(record, post.device):
                candidates += post.device.open_ports.values()
        other_ports = len(candidates) - 1
        if record.steps:
            candidates = _not_tried(candidates, record.steps)
        if not candidates:
            return None
        device, port = best_port(candidates, record.hints)
        gid = choose_gid(port.gids, record.hints.route)
        inline = min(record.wants.inline, device.probed.max_inline)
        return Seat(self._books.posts[device.id], port.number, gid, other_ports, _first_rung(record), inline)

    def _why_closed(self, seat: Seat) -> Refusal | None:
        """The world may have changed while the walk waited, or since the offer."""
        device = seat.post.device
        if device.id not in self._books.posts:
            return Refusal(Reason.NO_DEVICE, "the device was removed")
        if seat.port not in device.open_ports:
            return Refusal(Reason.PORT_DOWN, f"port {seat.port} is down")
        if seat.post.rests:
            return Refusal(Reason.DEVICE_RESTING, "the device keeps failing, and is being rested")
        return None

    def why_no_port(self, record: Record) -> Refusal:
        if posts := [post for post in self._books.posts.values() if self._is_wanted(record, post.device)]:
            post = next((post for post in posts if post.rests), posts[0])
            reason = Reason.DEVICE_RESTING if post.rests else Reason.PORT_DOWN
            record.steps = (Step(post.device.name, 0, _first_rung(record), reason),)
            why = "keeps failing, and is being rested" if post.rests else "has no active port with an address"
            return Refusal(reason, f"{post.device.name} {why}")
        name = record.wants.device
        device = self._devices.named(name) if name else next(iter(self._devices.by_id.values()), None)
        if device:
            return Refusal(Reason.NO_DEVICE, f"{device.name} gets no grants: {self._devices.why_unusable(device)}")
        return Refusal(Reason.NO_DEVICE, f"there is no device {name}" if name else "the host has no RDMA device")

    def step_down(self, record: Record, seat: Seat, refusal: Refusal) -> Seat | None:
        if seat.post.device.id in self._books.posts:
            self._books.sizing_steps[seat.post.device.name, refusal.reason] += 1
        if lower := note_refusal(record, seat, refusal):
            return lower
        if refusal.reason == Reason.DEVICE_ERROR:
            health.note_failure(self._books, seat.post)
        self.leave_gate(record, seat.post)
        return None

    def _grant(self, record: Record, seat: Seat) -> None:
        self._books.seat(record, seat)
        if not record.steps:
            record.cause = None
        if record.wants.will_confirm:
            record.state = "offered"
            self._books.set_deadline(("offer", record), self._books.config.admission.offer_seconds)
        else:
            self.activate(record, seat)
        self.end_walk(record)

    def activate(self, record: Record, seat: Seat) -> None:
        self.leave_gate(record, seat.post)
        record.state, record.was_active = "active", True
        self._books.changed[record] = None
        seat.post.failures = 0

    def evict(self, record: Record, refusal: Refusal, *, announce: bool = True) -> None:
        """Takes a seat away unasked. A process keeps its blocks, since they may still lie under a live QP."""
        if seat := record.seat:
            record.cause = None
            self.step_down(record, seat, refusal)
            if record.holder.pid is None:
                self._books.release_blocks(record)
            self.leave_rdma(record, record.cause or refusal, announce=announce)

    def leave_rdma(self, record: Record, cause: Refusal, *, announce: bool = True) -> None:
        """To TCP. If the request forbids that, a new connection ends and an old one waits, interrupted."""
        books = self._books
        self.give_up_seat(record)
        record.cause = cause
        if record.wants.fallback:
            if not record.on_tcp:
                books.fallbacks[cause.reason] += 1
            if announce and not record.on_tcp:
                books.events.publish(
                    Event(
                        kind="fallback",
                        holder=record.holder.name,
                        connection=record.id,
                        device=record.steps[0].device if record.steps else None,
                        reason=cause.reason,
                        detail=cause.detail,
                    )
                )
            books.set_on_tcp(record, True)
            record.state = "active"
        elif record.was_active or record.holding.runs:
            record.state = "interrupted"
        else:
            books.remove_record(record)
        self.end_walk(record)

    def give_up_seat(self, record: Record) -> None:
        if record.seat:
            self.leave_gate(record, record.seat.post)
            self._books.unseat(record)

    def leave_gate(self, record: Record, post: Post) -> None:
        if record.wants.will_confirm:
            post.gate.leave(record.holder, record)
            self._books.deadlines.cancel(("offer", record))
            self._freed_gates[post] = None

    def end_walk(self, record: Record) -> None:
        walk, record.walk = record.walk, None
        if walk:
            if walk.wait_until is not None:
                self._books.deadlines.cancel(("wait", record))
            if walk.on_end:
                walk.on_end()

    def stop_waiting(self, record: Record) -> None:
        """The wait for a slot is over, with none given."""
        if (walk := record.walk) and walk.seat:
            self.leave_gate(record, walk.seat.post)
            walk.wait_until = float("-inf")
            self.advance(record, walk)

    def admit(self, post: Post | None = None) -> None:
        """Gives the slots that have come free to those who wait."""
        if post:
            self._freed_gates[post] = None
        elif not self._freed_gates:
            return
        for _ in range(MAX_ADMITTED_AT_ONCE):
            if not self._freed_gates:
                return
            post = next(iter(self._freed_gates))
            record = post.gate.admit_next()
            if record is None:
                del self._freed_gates[post]
            elif walk := record.walk:
                # The GID table may have changed during the wait.
                if (seat := walk.seat) and (gids := post.device.ports[seat.port].gids):
                    walk.seat = replace(seat, gid=choose_gid(gids, record.hints.route))
                self.advance(record, walk)
        for post in self._freed_gates:
            self._books.set_deadline(("admit", post), 0)
