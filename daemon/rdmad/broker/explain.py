"""The ladder that a request would get now. Nothing is taken, counted or announced."""

import contextlib

from rdmad.broker import views
from rdmad.broker.broker import Broker
from rdmad.broker.records import Holder, Record, Seat
from rdmad.broker.sizing import try_rung
from rdmad.broker.walks import note_refusal
from rdmad.devices.placement import Hints
from rdmad.policy.gids import Route
from rdmad.policy.ledger import Holding
from rdmad.protocol.connections import Explanation, Request


def explain(broker: Broker, holder: Holder, request: Request, route: Route | None) -> Explanation:
    wants = broker.books.wants_of(request)
    record = Record(0, "", holder, wants, Hints(route, holder.facts.numa_node), Holding(holder.account), None, "active")
    with contextlib.ExitStack() as stack:
        for device in broker.devices.by_id.values():
            stack.enter_context(device.left_as_it_was())
        seat: Seat | None = None
        while not record.seat and (seat := seat or broker.walks.next_seat(record)):
            result = try_rung(broker.books, record, seat, take=False)
            if isinstance(result, Seat):
                record.seat = result
            else:
                seat = note_refusal(record, seat, result)
    if not record.seat:
        record.cause = record.cause or broker.walks.why_no_port(record)
        record.on_tcp = wants.fallback
    outcome = views.grant(record) | {"reason": None if record.seat or not record.cause else record.cause.reason}
    return Explanation.model_validate(
        outcome | {"transport": "rdma" if record.seat else "tcp" if wants.fallback else None}
    )
