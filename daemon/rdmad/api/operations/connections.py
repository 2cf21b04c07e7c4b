"""Operations on connections."""

import asyncio
import errno
from functools import partial
from typing import Annotated

from rdmad.api import pages, shortfall_views, views
from rdmad.api.caller import Caller
from rdmad.api.explain import explain
from rdmad.api.operations.table import Http, operation
from rdmad.api.service import Service
from rdmad.api.views import GrantFields
from rdmad.broker.processes import holder_name
from rdmad.broker.records import Booking, Holder
from rdmad.broker.states import SHOWN_AS
from rdmad.host.process import Facts, read_facts
from rdmad.policy.ledger import HolderAccount
from rdmad.policy.rights import Standing
from rdmad.protocol.base import ById, Empty, Page
from rdmad.protocol.connections import (
    Attempt,
    Confirmation,
    ConnectionQuery,
    Explanation,
    Grant,
    Hypothetical,
    RefusalReport,
    Renewal,
)
from rdmad.protocol.errors import NotFound, Problem, Refused, Unavailable
from rdmad.protocol.reach import Grants, LeasedRequest, Opening, Openings, PathReport, Retrial
from rdmad.protocol.usage import SearchQuery, Shortfall


class ConnectionPage(Page[Grant]):
    pass


class ShortfallPage(Page[Shortfall]):
    pass


def _own(service: Service, caller: Caller, connection_id: str) -> Booking:
    booking = service.books.bookings.get(connection_id)
    if not booking or not booking.is_grant:
        raise NotFound(f"there is no connection {connection_id}")
    caller.require_owner(booking.holder, f"connection {connection_id}")
    return booking


async def outcome(service: Service, booking: Booking) -> GrantFields:
    if booking.walk:
        ended = asyncio.Event()
        booking.walk.on_end = ended.set
        await ended.wait()
    if booking.cause and not booking.placement and not booking.on_tcp:
        attempts = [Attempt.model_validate(each) for each in views.attempts(booking)]
        raise Refused(views.detail(booking), reason=booking.cause.reason, attempts=attempts)
    if not booking.is_grant:
        raise NotFound(f"connection {booking.id} was closed while it waited")
    books = service.books
    if booking in books.changed:
        # A grant that a restart would forget is no grant. One that was never stored is taken back.
        if not booking.is_stored:
            service.broker.close(booking)
        raise Unavailable(f"the books cannot be stored: {books.storage_failure}")
    return views.grant(booking)


@operation("Open", Http("POST", "/v1/connections", 201, LeasedRequest), wrapper="connection")
async def open_connection(service: Service, caller: Caller, request: Opening) -> GrantFields:
    """Asks for a connection, and gets one on RDMA or on TCP."""
    route = await service.route_to(request.peer, request.reach) if request.peer else None
    if caller.peer:
        holder = await caller.process(service)
        booking = service.broker.open(holder, request, route, None, caller.client(), request.reach)
        caller.undo = partial(service.broker.take_back, [booking])
    else:
        leased = LeasedRequest.model_validate(request)
        holder = service.http_holder(leased.holder)
        booking = service.broker.open(holder, request, route, leased.ttl_seconds, reach=request.reach)
    return await outcome(service, booking)


@operation("OpenMany")
async def open_many(service: Service, caller: Caller, wanted: Openings) -> Annotated[dict[str, object], Grants]:
    """Asks for several connections at once. Each walks the ladder by itself. If one is refused, none is given."""
    request = wanted.request
    await service.call_turns.take(caller.lane, calls=wanted.count)
    route = await service.route_to(request.peer, request.reach) if request.peer else None
    holder = await caller.process(service)
    bookings = service.broker.open_many(holder, wanted, route, caller.client())
    try:
        items = [await outcome(service, booking) for booking in bookings]
    except Problem:
        service.broker.take_back(bookings)
        raise
    caller.undo = partial(service.broker.take_back, bookings)
    return {"items": items}


@operation("Confirm", Http("POST", "/v1/connections/{id}/confirm"), wrapper="connection")
async def confirm(service: Service, caller: Caller, real: Confirmation) -> GrantFields:
    """Says that the QP exists. If its real caps do not fit, the answer is the next offer instead."""
    booking = _own(service, caller, real.id)
    service.broker.confirm(booking, real)
    return await outcome(service, booking)


@operation("Refuse", Http("POST", "/v1/connections/{id}/refuse"), wrapper="connection")
async def refuse(service: Service, caller: Caller, report: RefusalReport) -> GrantFields:
    """Says that the QP could not be made, or is gone. Gives the next rung, the next device, or TCP."""
    if caller.peer and report.errno in (errno.ENOMEM, errno.EPERM):
        await caller.process(service, fresh=True)
    booking = _own(service, caller, report.id)
    if caller.peer and report.errno:
        service.monitor.incidents.note_report(booking.holder, report.stage or "create_qp", report.errno)
    service.broker.refuse(booking, report)
    return await outcome(service, booking)


@operation("Retry", Http("POST", "/v1/connections/{id}/retry"), wrapper="connection")
async def retry(service: Service, caller: Caller, retrial: Retrial) -> GrantFields:
    """Asks for RDMA again, on the blocks that the connection has. Its old QP must be gone."""
    route = _own(service, caller, retrial.id).hints.route
    if peer := retrial.peer or (route.peer if route else None):
        route = await service.route_to(peer, retrial.reach)
    booking = _own(service, caller, retrial.id)
    service.broker.retry(booking, route, tuple(retrial.avoid), retrial.reach)
    return await outcome(service, booking)


@operation("ReportPath")
async def report_path(service: Service, caller: Caller, report: PathReport) -> Empty:
    """Says how a pair of ports has fared, which guides this user's later connections to that peer."""
    holder = await caller.process(service)
    device = service.broker.devices.by_id.get(report.device_id)
    if not device or report.port not in device.ports:
        raise NotFound(f"there is no device with the id {report.device_id} and a port {report.port}")
    service.books.paths.note(holder.uid, report, service.books.clock())
    return Empty()


@operation("Renew", Http("POST", "/v1/connections/{id}/renew"), on_socket=False)
async def renew(service: Service, caller: Caller, renewal: Renewal) -> GrantFields:
    """Extends the lease."""
    booking = _own(service, caller, renewal.id)
    service.broker.renew(booking, renewal.ttl_seconds)
    return views.grant(booking)


@operation("Close", Http("DELETE", "/v1/connections/{id}", 204))
async def close(service: Service, caller: Caller, which: ById) -> Empty:
    """Frees all that the connection holds, or a spare QP. A connection's QP must be gone."""
    if spare := service.books.spare_qps.get(which.id):
        caller.require_owner(spare.holder, f"spare QP {which.id}")
        service.broker.close(spare)
    else:
        service.broker.close(_own(service, caller, which.id))
    return Empty()


@operation("Explain", Http("POST", "/v1/explain"))
async def explain_request(service: Service, caller: Caller, request: Hypothetical) -> Explanation:
    """Shows the ladder that a request would get now, and takes nothing. A real device may still refuse a rung."""
    route = await service.route_to(request.peer) if request.peer else None
    pid = request.pid or (caller.peer.pid if caller.peer and not request.holder else None)
    facts = await service.processes.in_thread(caller.rights.uid, partial(read_facts, pid)) if pid else Facts()
    if request.pid and facts.started is None:
        raise NotFound(f"there is no process {pid}")
    name = holder_name(pid) if pid else request.holder or "http"
    holder = Holder(0, name, pid, facts.uid, facts, HolderAccount(service.books.owner_of(facts.uid)))
    if known := service.books.holders.get(name):
        holder.account = known.account
    else:
        holder.account.quotas = service.books.quotas_of(holder)
    return explain(service.broker, holder, request, route)


@operation("GetConnection", Http("GET", "/v1/connections/{id}"), wrapper="connection", needs=Standing.USER)
async def get_connection(service: Service, caller: Caller, which: ById) -> GrantFields:
    """Shows one connection."""
    booking = service.books.bookings.get(which.id)
    if not (booking and booking.is_listed and caller.rights.may_see(booking.holder.uid)):
        raise NotFound(f"there is no connection {which.id}")
    return views.grant(booking)


@operation("ListConnections", Http("GET", "/v1/connections"), needs=Standing.USER)
async def list_connections(service: Service, caller: Caller, query: ConnectionQuery) -> ConnectionPage:
    """Lists connections, oldest first."""

    def keep(booking: Booking) -> bool:
        return (
            booking.is_listed
            and caller.rights.may_see(booking.holder.uid)
            and query.state in (None, SHOWN_AS[booking.state])
            and query.transport in (None, "tcp" if booking.on_tcp else "rdma")
            and query.device in (None, booking.placement and booking.placement.booked.device.name)
            and query.holder in (None, booking.holder.name)
        )

    return ConnectionPage.model_validate(
        await pages.oldest_first(caller, service.books.bookings.values(), query, views.grant, keep)
    )


@operation("ListShortfalls", Http("GET", "/v1/shortfalls"), needs=Standing.USER)
async def list_shortfalls(service: Service, caller: Caller, query: SearchQuery) -> ShortfallPage:
    """Lists the connections that are interrupted, on TCP, shrunken or elastic, grouped by holder and reason."""
    found = await pages.searched(
        caller,
        service.books.shortfalls.groups.values(),
        query,
        shortfall_views.shortfall,
        lambda group: caller.rights.may_see(group.key[0].uid),
        texts=shortfall_views.texts,
        rank=shortfall_views.rank,
    )
    return ShortfallPage.model_validate(found)
