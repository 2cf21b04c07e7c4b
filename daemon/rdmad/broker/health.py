"""Rests a device that keeps failing, and tries it again later."""

from functools import partial

from rdmad.broker.books import Books
from rdmad.broker.records import BookedDevice
from rdmad.protocol.events import Event

FAILURES_BEFORE_CHECK = 3
MAX_REST_DOUBLINGS = 4


def note_failure(books: Books, booked: BookedDevice) -> None:
    """Holders' refusals alone never rest a device, or one holder could take it from all the others."""
    booked.failures += 1
    if booked.failures >= FAILURES_BEFORE_CHECK and not booked.rests:
        check(books, booked)


def check(books: Books, booked: BookedDevice) -> None:
    if not booked.being_checked:
        booked.being_checked = True
        booked.device.check_health(partial(_on_result, books, booked))


def _on_result(books: Books, booked: BookedDevice, healthy: bool) -> None:
    booked.being_checked = False
    device = booked.device
    if books.devices.get(device.id) is not booked:
        return
    if healthy:
        if booked.rests:
            end_rest(books, booked)
        booked.failures = 0
        return
    seconds = books.config.admission.rest_seconds * (1 << min(booked.rests, MAX_REST_DOUBLINGS))
    booked.rests += 1
    books.set_deadline(("rest", booked), seconds)
    detail = f"{booked.failures} requests failed, and so did the daemon's own probe; the next probe is in {seconds:g} s"
    books.events.publish(Event(kind="device_resting", device=device.name, device_id=device.id, detail=detail))


def end_rest(books: Books, booked: BookedDevice) -> None:
    booked.rests = booked.failures = 0
    books.deadlines.cancel(("rest", booked))
    books.events.publish(Event(kind="device_ready", device=booked.device.name, device_id=booked.device.id))
