"""Rests a device that keeps failing, and tries it again later."""

from functools import partial

from rdmad.broker.books import Books
from rdmad.broker.records import Post
from rdmad.protocol.events import Event

FAILURES_BEFORE_CHECK = 3
MAX_REST_DOUBLINGS = 4


def note_failure(books: Books, post: Post) -> None:
    """Holders' refusals alone never rest a device, or one holder could take it from all the others."""
    post.failures += 1
    if post.failures >= FAILURES_BEFORE_CHECK and not post.rests:
        check(books, post)


def check(books: Books, post: Post) -> None:
    if not post.being_checked:
        post.being_checked = True
        post.device.check_health(partial(_on_result, books, post))


def _on_result(books: Books, post: Post, healthy: bool) -> None:
    post.being_checked = False
    device = post.device
    if books.posts.get(device.id) is not post:
        return
    if healthy:
        if post.rests:
            end_rest(books, post)
        post.failures = 0
        return
    seconds = books.config.admission.rest_seconds * (1 << min(post.rests, MAX_REST_DOUBLINGS))
    post.rests += 1
    books.set_deadline(("rest", post), seconds)
    detail = f"{post.failures} requests failed, and so did the daemon's own probe; the next probe is in {seconds:g} s"
    books.events.publish(Event(kind="device_resting", device=device.name, device_id=device.id, detail=detail))


def end_rest(books: Books, post: Post) -> None:
    post.rests = post.failures = 0
    books.deadlines.cancel(("rest", post))
    books.events.publish(Event(kind="device_ready", device=post.device.name, device_id=post.device.id))
