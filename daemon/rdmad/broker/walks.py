"""Walks a connection down the ladder and across the devices, through admission, to a grant or to TCP."""

from dataclasses import replace

from rdmad.broker import health
from rdmad.broker.books import Books
from rdmad.broker.records import BookedDevice, Booking, Placement, Step, Walk
from rdmad.broker.sizing import try_rung
from rdmad.broker.states import Change
from rdmad.devices.device import Device
from rdmad.devices.placement import best_port, open_ports
from rdmad.devices.pool import DevicePool
from rdmad.policy.gids import choose_gid
from rdmad.policy.ladder import Rung
from rdmad.policy.partitions import pkey_index
from rdmad.policy.paths import Known
from rdmad.protocol.devices import Port
from rdmad.protocol.events import Event
from rdmad.protocol.reasons import HALVING_REASONS, Reason, Refusal

# So that a long queue on a port that has just failed cannot hold the event loop.
MAX_ADMITTED_AT_ONCE = 128
# These rule out one port. Any other refusal rules out the whole device.
PORT_REASONS = (Reason.PORT_DOWN, Reason.PATH_FAILED)

_NOTHING_KNOWN = Known()


def _first_rung(booking: Booking) -> Rung:
    """A connection that kept its blocks asks for no more than they hold."""
    return booking.blocks_rung or booking.wants.rung


def _not_tried(candidates: list[tuple[Device, Port]], steps: tuple[Step, ...]) -> list[tuple[Device, Port]]:
    tried = {(step.device, step.port if step.reason in PORT_REASONS else None) for step in steps}
    return [
        (device, port) for device, port in candidates if not tried & {(device.name, None), (device.name, port.number)}
    ]


def note_refusal(booking: Booking, placement: Placement, refusal: Refusal) -> Placement | None:
    """Returns the next rung on the same port, if the ladder goes on."""
    device = placement.booked.device
    booking.steps += (Step(device.name, placement.port, placement.rung, refusal.reason),)
    if not booking.cause or booking.steps[0].device == device.name:
        booking.cause = Refusal(refusal.reason, f"{placement.rung} on {device.name}: {refusal.detail}")
    if refusal.reason in HALVING_REASONS and (lower := placement.rung.halved(booking.wants.floor)):
        return replace(placement, rung=lower, inline=min(booking.wants.inline, device.probed.max_inline))
    return None


class Walks:
    def __init__(self, books: Books, devices: DevicePool) -> None:
        self._books = books
        self._devices = devices
        self._freed_gates: dict[BookedDevice, None] = {}

    def start(self, booking: Booking, placement: Placement | None = None) -> None:
        """Goes on from `placement`, or from the best device not yet tried."""
        booking.walk = Walk(placement)
        self.advance(booking, booking.walk)

    def advance(self, booking: Booking, walk: Walk) -> None:
        while placement := walk.placement or self.next_placement(booking):
            walk.placement = placement
            outcome = self._why_closed(booking, placement)
            if (
                not outcome
                and booking.wants.will_confirm
                and not placement.booked.gate.enter(booking.holder.account, booking)
            ):
                if walk.wait_until is None:
                    walk.wait_until = self._books.clock() + self._books.config.admission.wait_seconds
                patience = walk.wait_until - self._books.clock()
                if patience > 0 and placement.booked.gate.wait(booking.holder.account, booking):
                    self._books.set_deadline(("wait", booking), patience)
                    if booking.is_grant:
                        self._books.shortfalls.note(booking)
                    return
                outcome = Refusal(
                    Reason.BUSY, f"the user's share of {placement.booked.gate.slots} setup slots stayed taken"
                )
            result = outcome or try_rung(self._books, booking, placement)
            if isinstance(result, Placement):
                self._grant(booking, result)
                return
            if not self._books.revoke_spare_qps_for(booking.holder, result.reason):
                walk.placement = self.step_down(booking, placement, result)
        self.leave_rdma(booking, booking.cause if booking.steps and booking.cause else self.why_no_port(booking))

    def _is_wanted(self, booking: Booking, device: Device) -> bool:
        return booking.wants.device in (None, device.name) and not self._devices.why_unusable(device)

    def next_placement(self, booking: Booking) -> Placement | None:
        books, hints = self._books, booking.hints
        candidates: list[tuple[Device, Port]] = []
        for booked in books.devices.values():
            if not booked.rests and self._is_wanted(booking, booked.device):
                candidates += open_ports(booked.device, hints).values()
        if pkey := booking.wants.pkey:
            candidates = [(device, port) for device, port in candidates if pkey_index(port, pkey) is not None]
        other_ports = len(candidates) - 1
        if booking.steps:
            candidates = _not_tried(candidates, booking.steps)
        if not candidates:
            return None
        known = (
            books.paths.known(booking.holder.uid, hints.route.peer, hints.peer_port, books.clock())
            if hints.route
            else {}
        )
        device, port = best_port(candidates, hints, known)
        gid, way = choose_gid(port.gids, hints.route), known.get((device.id, port.number), _NOTHING_KNOWN)
        inline = min(booking.wants.inline, device.probed.max_inline)
        return Placement(books.devices[device.id], port.number, gid, other_ports, _first_rung(booking), inline, way)

    def _why_closed(self, booking: Booking, placement: Placement) -> Refusal | None:
        """The world may have changed while the walk waited, or since the offer."""
        device = placement.booked.device
        if device.id not in self._books.devices:
            return Refusal(Reason.NO_DEVICE, "the device was removed")
        if placement.port not in open_ports(device, booking.hints):
            return Refusal(Reason.PORT_DOWN, f"port {placement.port} is down")
        if placement.booked.rests:
            return Refusal(Reason.DEVICE_RESTING, "the device keeps failing, and is being rested")
        return None

    def why_no_port(self, booking: Booking) -> Refusal:
        hints = booking.hints
        if hints.unseen_device and booking.wants.device in (None, hints.unseen_device) and not hints.own_gids:
            why = "in exclusive mode (rdma system show) a device shows in one network namespace only"
            return Refusal(Reason.NO_DEVICE, f"the holder has {hints.unseen_device}, which rdmad cannot see: {why}")
        if wanted := [booked for booked in self._books.devices.values() if self._is_wanted(booking, booked.device)]:
            booked = max(wanted, key=lambda each: (each.rests > 0, bool(open_ports(each.device, hints))))
            if booked.rests:
                reason, why = Reason.DEVICE_RESTING, "keeps failing, and is being rested"
            elif open_ports(booked.device, hints):
                reason, why = Reason.NO_PARTITION, f"has no port in partition {booking.wants.pkey or 0:#06x}"
            else:
                where = "" if hints.own_gids is None else " in the holder's network namespace"
                reason, why = Reason.PORT_DOWN, f"has no active port with an address{where}"
            booking.steps = (Step(booked.device.name, 0, _first_rung(booking), reason),)
            return Refusal(reason, f"{booked.device.name} {why}")
        name = booking.wants.device
        device = self._devices.named(name) if name else next(iter(self._devices.by_id.values()), None)
        if device:
            return Refusal(Reason.NO_DEVICE, f"{device.name} gets no grants: {self._devices.why_unusable(device)}")
        return Refusal(Reason.NO_DEVICE, f"there is no device {name}" if name else "the host has no RDMA device")

    def step_down(self, booking: Booking, placement: Placement, refusal: Refusal) -> Placement | None:
        if placement.booked.device.id in self._books.devices:
            self._books.sizing_steps[placement.booked.device.name, refusal.reason] += 1
        if lower := note_refusal(booking, placement, refusal):
            return lower
        if refusal.reason == Reason.DEVICE_ERROR:
            health.note_failure(self._books, placement.booked)
        self.leave_gate(booking, placement.booked)
        return None

    def _grant(self, booking: Booking, placement: Placement) -> None:
        self._books.place(booking, placement)
        if not booking.steps:
            booking.cause = None
        if booking.wants.will_confirm:
            self._books.move(booking, Change.OFFER)
            self._books.set_deadline(("offer", booking), self._books.config.admission.offer_seconds)
        else:
            self.activate(booking, placement)
        self.end_walk(booking)

    def activate(self, booking: Booking, placement: Placement) -> None:
        self.leave_gate(booking, placement.booked)
        self._books.move(booking, Change.ACTIVATE)
        booking.was_active = True
        self._books.changed[booking] = None
        placement.booked.failures = 0

    def evict(self, booking: Booking, refusal: Refusal, *, announce: bool = True) -> None:
        """Takes a placement away unasked. A process keeps its blocks, since they may still lie under a live QP."""
        if placement := booking.placement:
            booking.cause = None
            self.step_down(booking, placement, refusal)
            if booking.holder.pid is None:
                self._books.release_blocks(booking)
            self.leave_rdma(booking, booking.cause or refusal, announce=announce)

    def leave_rdma(self, booking: Booking, cause: Refusal, *, announce: bool = True) -> None:
        """To TCP. If the request forbids that, a new connection ends and an old one waits, interrupted."""
        books = self._books
        self.give_up_placement(booking)
        booking.cause = cause
        if booking.wants.fallback:
            if not booking.on_tcp:
                books.fallbacks[cause.reason] += 1
            if announce and not booking.on_tcp:
                books.events.publish(
                    Event(
                        kind="fallback",
                        holder=booking.holder.name,
                        uid=booking.holder.uid,
                        connection=booking.id,
                        device=booking.steps[0].device if booking.steps else None,
                        reason=cause.reason,
                        detail=cause.detail,
                    )
                )
            books.move(booking, Change.FALL_BACK)
            books.changed[booking] = None
        elif booking.was_active or booking.holding.runs:
            books.move(booking, Change.INTERRUPT)
        else:
            books.remove_booking(booking)
        self.end_walk(booking)

    def give_up_placement(self, booking: Booking) -> None:
        if booking.placement:
            self.leave_gate(booking, booking.placement.booked)
            self._books.unplace(booking)

    def leave_gate(self, booking: Booking, booked: BookedDevice) -> None:
        if booking.wants.will_confirm:
            booked.gate.leave(booking.holder.account, booking)
            self._books.deadlines.cancel(("offer", booking))
            self._freed_gates[booked] = None

    def end_walk(self, booking: Booking) -> None:
        walk, booking.walk = booking.walk, None
        if walk:
            if walk.wait_until is not None:
                self._books.deadlines.cancel(("wait", booking))
            if walk.on_end:
                walk.on_end()

    def stop_waiting(self, booking: Booking) -> None:
        """The wait for a slot is over, with none given."""
        if (walk := booking.walk) and walk.placement:
            self.leave_gate(booking, walk.placement.booked)
            walk.wait_until = float("-inf")
            self.advance(booking, walk)

    def admit(self, booked: BookedDevice | None = None) -> None:
        """Gives the slots that have come free to those who wait."""
        if booked:
            self._freed_gates[booked] = None
        elif not self._freed_gates:
            return
        for _ in range(MAX_ADMITTED_AT_ONCE):
            if not self._freed_gates:
                return
            booked = next(iter(self._freed_gates))
            booking = booked.gate.admit_next()
            if booking is None:
                del self._freed_gates[booked]
            elif walk := booking.walk:
                # The GID table may have changed during the wait.
                placement = walk.placement
                if placement and (found := open_ports(booked.device, booking.hints).get(placement.port)):
                    walk.placement = replace(placement, gid=choose_gid(found[1].gids, booking.hints.route))
                self.advance(booking, walk)
        for booked in self._freed_gates:
            self._books.set_deadline(("admit", booked), 0)
