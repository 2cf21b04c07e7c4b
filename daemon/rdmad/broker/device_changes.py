"""What becomes of connections when a device or a port changes."""

import functools
from dataclasses import replace

from rdmad.broker import health
from rdmad.broker.books import Books
from rdmad.broker.records import Post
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
        books.posts[device.id] = Post(books.next_serial(), device, Gate(books.config.admission.setups_per_device))
        self._announce("device_added", device)

    def device_ready(self, device: Device) -> None:
        health.end_rest(self._books, self._books.posts[device.id])

    def device_renamed(self, device: Device, old_name: str) -> None:
        post = self._books.posts[device.id]
        # Connections that shared their wants go on sharing them, so that each is encoded only once.
        renamed = functools.cache(functools.partial(replace, device=device.name))
        for record in self._books.records.values():
            if record.wants.device == old_name:
                record.wants = renamed(record.wants)
                self._books.changed[record] = None
        self._books.store()
        self._forget_steps(old_name)
        self._announce("device_renamed", device, connections=len(post.records), detail=f"it was {old_name}")

    def device_removed(self, device: Device) -> None:
        books = self._books
        post = books.posts.pop(device.id)
        books.deadlines.cancel(("rest", post))
        self._announce("device_removed", device, connections=len(post.records))
        for record in list(post.records):
            # One event tells of them all: an event for each would cut off every listener.
            self._walks.evict(record, Refusal(Reason.NO_DEVICE, "the device was removed"), announce=False)
        for holder in books.holders.values():
            books.ledger.forget_device(holder.account, device.account)
        self._forget_steps(device.name)
        self._walks.admit(post)
        books.store()

    def gids_changed(self, device: Device, port: int) -> None:
        self._announce("gids_changed", device, port)

    def port_flipped(self, device: Device, port: int) -> None:
        post, is_up = self._books.posts[device.id], port in device.open_ports
        records = [record for record in post.records if record.seat and record.seat.port == port]
        for record in records:
            if not is_up:
                record.state = "interrupted"
                self._walks.leave_gate(record, post)
            elif not record.wants.will_confirm:
                record.state = "active"
        if records and not is_up:
            # One row says it for all of them.
            self._books.port_downs[device.id, port] = self._books.clock()
        self._announce("port_up" if is_up else "port_down", device, port, len(records))
        self._walks.admit()
        self._books.store()
