"""What becomes of connections when a device or a port changes."""

import functools

from rdmad.broker import health
from rdmad.broker.books import Books
from rdmad.broker.records import BookedDevice, Booking, Wants
from rdmad.broker.states import Change, State
from rdmad.broker.walks import Walks
from rdmad.devices.device import Device
from rdmad.policy.admission import Gate
from rdmad.protocol.events import Event
from rdmad.protocol.reasons import Reason, Refusal


class DeviceChanges:
    def __init__(self, books: Books, walks: Walks) -> None:
        self._books = books
        self._walks = walks

    def _announce(
        self,
        kind: str,
        device: Device,
        port: int | None = None,
        connections: int | None = None,
        detail: str | None = None,
    ) -> None:
        self._books.events.publish(
            Event(kind=kind, device=device.name, device_id=device.id, port=port, connections=connections, detail=detail)
        )

    def _forget_steps(self, name: str) -> None:
        for key in [key for key in self._books.sizing_steps if key[0] == name]:
            del self._books.sizing_steps[key]

    def device_added(self, device: Device) -> None:
        books = self._books
        books.devices[device.id] = BookedDevice(
            books.next_serial(), device, Gate(books.config.admission.setups_per_device)
        )
        self._announce("device_added", device)

    def device_ready(self, device: Device) -> None:
        health.end_rest(self._books, self._books.devices[device.id])

    def device_renamed(self, device: Device, old_name: str) -> None:
        booked = self._books.devices[device.id]
        # Connections that shared their wants go on sharing them, so that each is encoded only once.
        renamed = functools.cache(lambda wants: Wants(**wants.as_fields | {"device": device.name}))
        for booking in self._books.bookings.values():
            if booking.wants.device == old_name:
                booking.wants = renamed(booking.wants)
                self._books.changed[booking] = None
        self._books.store()
        self._forget_steps(old_name)
        self._announce("device_renamed", device, connections=len(booked.bookings), detail=f"it was {old_name}")

    def device_removed(self, device: Device) -> None:
        books = self._books
        booked = books.devices.pop(device.id)
        books.deadlines.cancel(("rest", booked))
        self._announce("device_removed", device, connections=booked.connections)
        books.revoke_spare_qps(lambda spare: spare.holding.device is device.account)
        for qp in [each for each in booked.bookings if each.state is State.REPORTED]:
            books.remove_booking(qp)
        for booking in list(booked.bookings):
            # One event tells of them all: an event for each would cut off every listener.
            self._walks.evict(booking, Refusal(Reason.NO_DEVICE, "the device was removed"), announce=False)
        for holder in books.holders.values():
            books.ledger.forget_device(holder.account, device.account)
        self._forget_steps(device.name)
        self._walks.admit(booked)
        books.store()

    def _bookings_on(self, device: Device, port: int) -> list[Booking]:
        booked = self._books.devices[device.id]
        return [booking for booking in booked.bookings if booking.placement and booking.placement.port == port]

    def gids_changed(self, device: Device, port: int) -> None:
        has_pods = any(booking.hints.own_gids for booking in self._bookings_on(device, port))
        if has_pods and device.ports[port].state != "active":
            self.port_flipped(device, port)  # It was open only in their namespaces.
            return
        self._books.paths.forget_port((device.id, port))
        self._announce("gids_changed", device, port)

    def port_flipped(self, device: Device, port: int) -> None:
        booked, is_up = self._books.devices[device.id], port in device.open_ports
        self._books.paths.forget_port((device.id, port))
        bookings = self._bookings_on(device, port)
        for booking in bookings:
            if not is_up:
                self._books.move(booking, Change.INTERRUPT)
                self._walks.leave_gate(booking, booked)
            elif not booking.wants.will_confirm:
                self._books.move(booking, Change.ACTIVATE)
        if bookings and not is_up:
            # One row says it for all of them.
            self._books.port_downs[device.id, port] = self._books.clock()
        self._announce("port_up" if is_up else "port_down", device, port, len(bookings))
        self._walks.admit()
        self._books.store()
