"""QPs that a client makes before it has a connection for them.

A spare is a booking that is neither listed nor stored. It is never connected either, so it touches no block, and the
books can drop it without waiting for its holder.
"""

from dataclasses import replace
from typing import cast

from rdmad.broker import sizing
from rdmad.broker.books import Books
from rdmad.broker.records import Booking, Client, Placement, Wants
from rdmad.broker.states import Change, State
from rdmad.broker.walks import Walks
from rdmad.devices.placement import Hints
from rdmad.policy.ledger import Holding
from rdmad.policy.spare_qps import MAX_SPARE_SECONDS, has_plenty
from rdmad.protocol.errors import Conflict


def _has_room(books: Books, spare: Booking, placement: Placement) -> bool:
    device, holder = placement.booked.device, spare.holder
    quote, ring_bytes = sizing.quote_of(spare.wants, placement), sum(placement.rung) * spare.wants.block_size
    if quote.refusal or placement.booked.gate.waiting or placement.booked.failures:
        return False
    memlock_bytes = sizing.memlock_of(holder, device)
    return has_plenty(books.ledger, holder.account, device.account, quote.price, ring_bytes, memlock_bytes)


def top_up(books: Books, walks: Walks, client: Client, wants: Wants, hints: Hints) -> list[Booking]:
    """Each has all that is wanted. There is no ladder."""
    holder, spares = client.holder, []
    while holder.spare_qps < books.config.sizing.spare_qps and not books.why_no_row(holder, spare=True):
        spare = Booking(*books.new_id(), holder, wants, hints, Holding(holder.account), None, State.SPARE, client)
        placement = walks.next_placement(spare)
        if not placement or not _has_room(books, spare, placement):
            break
        if not isinstance(granted := sizing.try_rung(books, spare, placement), Placement):
            break
        spare.placement = granted
        books.enter(spare)
        books.set_deadline(("spare_qp", spare), MAX_SPARE_SECONDS)
        spares.append(spare)
    return spares


def offer(books: Books, walks: Walks, spare: Booking, hints: Hints) -> None:
    """Makes it an offered connection, if its port is as good for this peer as any."""
    made = cast(Placement, spare.placement)
    spare.hints = replace(hints, spare_on=(made.booked.device.id, made.port))
    best = walks.next_placement(spare)
    if not best or (best.booked, best.port) != (made.booked, made.port):
        raise Conflict("the spare QP is not on the best port for this peer")
    books.strike_out(spare)
    spare.serial = books.next_serial()  # Connections are listed in the order of their serials.
    books.place(spare, replace(best, inline=made.inline))
    books.move(spare, Change.OFFER)
    books.enter(spare)
