"""The ladder that a request would get now. Nothing is taken, counted or announced."""

import contextlib
from dataclasses import replace

from rdmad.api import views
from rdmad.broker.broker import Broker
from rdmad.broker.records import Booking, Holder, Placement
from rdmad.broker.sizing import try_rung
from rdmad.broker.states import State
from rdmad.broker.walks import note_refusal
from rdmad.devices.placement import Hints
from rdmad.policy.gids import Route
from rdmad.policy.ledger import Holding
from rdmad.protocol.connections import Explanation, Request


def explain(broker: Broker, holder: Holder, request: Request, route: Route | None) -> Explanation:
    wants = broker.books.wants_of(request)
    booking = Booking(
        0, "", holder, wants, Hints(route, holder.facts.numa_node), Holding(holder.account), None, State.ACTIVE
    )
    with contextlib.ExitStack() as stack:
        for device in broker.devices.by_id.values():
            stack.enter_context(device.left_as_it_was())
        placement: Placement | None = None
        while not booking.placement and (placement := placement or broker.walks.next_placement(booking)):
            result = try_rung(broker.books, booking, placement, stack)
            if isinstance(result, Placement):
                booking.placement = result
            else:
                placement = note_refusal(booking, placement, result)
    if not booking.placement:
        booking.cause = booking.cause or broker.walks.why_no_port(booking)
        booking = replace(booking, state=State.ON_TCP if wants.fallback else State.INTERRUPTED)
    outcome = views.grant(booking) | {
        "reason": None if booking.placement or not booking.cause else booking.cause.reason
    }
    return Explanation.model_validate(
        outcome | {"transport": "rdma" if booking.placement else "tcp" if wants.fallback else None}
    )
