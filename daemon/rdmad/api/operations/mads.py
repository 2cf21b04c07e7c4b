"""Operations on MAD subscriptions."""

import asyncio

from rdmad.api import pages
from rdmad.api.caller import Caller
from rdmad.api.operations.table import Http, operation
from rdmad.api.service import Service
from rdmad.broker.mads.exchange import Subscriber
from rdmad.broker.mads.subscriptions import gid_text, noisiest
from rdmad.broker.records import Client, Holder
from rdmad.policy.rights import Standing
from rdmad.protocol.base import ById, Empty, Page
from rdmad.protocol.errors import Forbidden, NotFound
from rdmad.protocol.mads import (
    LeasedMadRequest,
    Mad,
    MadQuery,
    MadQueueState,
    MadReceiving,
    MadRequest,
    Mads,
    MadSending,
    MadSource,
)

_PATH = "/v1/mad/subscriptions"


class MadQueuePage(Page[MadQueueState]):
    pass


def _view(subscriber: Subscriber) -> MadQueueState:
    exchange, queue = subscriber.exchange, subscriber.queue
    return MadQueueState(
        id=subscriber.id,
        holder=subscriber.holder.name,
        state="device_removed" if exchange.is_removed else "active",
        simulated=bool(exchange.device and exchange.device.simulated),
        device=exchange.name,
        port=exchange.number,
        mgmt_class=subscriber.sender.mgmt_class,
        class_version=subscriber.sender.class_version,
        methods=subscriber.methods,
        max_messages=queue.max_messages,
        max_bytes=queue.max_bytes,
        queued=len(queue),
        queued_bytes=queue.unsolicited_bytes + queue.own_bytes,
        high_water=queue.high_water,
        high_water_bytes=queue.high_water_bytes,
        received=queue.received,
        dropped=queue.dropped,
        timeouts=queue.timeouts,
        outstanding=len(subscriber.pending) + queue.own,
        noisiest=[
            MadSource(lid=lid, gid=gid_text(gid), arrivals=arrivals, dropped=dropped)
            for (lid, gid), (arrivals, dropped) in noisiest(queue)
        ],
    )


def _find(service: Service, caller: Caller, subscription_id: str) -> Subscriber:
    subscriber = service.mads.by_id.get(subscription_id)
    if not subscriber or not caller.rights.may_see(subscriber.holder.uid):
        raise NotFound(f"there is no subscription {subscription_id}")
    return subscriber


def _own(service: Service, caller: Caller, subscription_id: str) -> Subscriber:
    subscriber = _find(service, caller, subscription_id)
    caller.require_owner(subscriber.holder, f"subscription {subscription_id}")
    service.mads.renew(subscriber)
    return subscriber


@operation("OpenMadQueue", Http("POST", _PATH, 201, LeasedMadRequest), wrapper="subscription")
async def open_queue(service: Service, caller: Caller, request: MadRequest) -> MadQueueState:
    """Subscribes to a class of MADs on a port. It is for administrators."""
    if not caller.is_administrator:
        raise Forbidden("only root and the daemon's own user may subscribe to MADs")
    if service.books.config.monitor_only:
        raise Forbidden("the daemon is set to monitor only")
    process = await service.processes.holder(caller.peer) if caller.peer else None
    leased = None if process else LeasedMadRequest.model_validate(request)

    def owner() -> tuple[Holder, Client | None]:
        if leased:
            return service.http_holder(leased.holder), None
        if not process or service.books.holders.get(process.name) is not process:
            raise NotFound("the caller has exited")
        return process, caller.client()

    subscriber = await service.mads.subscribe(request, owner, leased.ttl_seconds if leased else None)
    caller.undo = lambda: service.mads.end(subscriber)
    return _view(subscriber)


@operation("SendMad", Http("POST", _PATH + "/{id}/send"))
async def send(service: Service, caller: Caller, sending: MadSending) -> Empty:
    """Sends a MAD. The answer to a request, or its timeout, comes to this subscription alone."""
    await service.mads.send(_own(service, caller, sending.id), sending)
    return Empty()


@operation("ReceiveMads", Http("POST", _PATH + "/{id}/receive"))
async def receive(service: Service, caller: Caller, wanted: MadReceiving) -> Mads:
    """Takes MADs from the queue, oldest first."""
    messages = await service.mads.receive(
        _own(service, caller, wanted.id), wanted.max, wanted.wait_seconds, caller.is_gone
    )
    return Mads(
        items=[
            Mad(
                status="timed_out" if each.timed_out else "received", mad=each.mad, lid=each.lid, gid=gid_text(each.gid)
            )
            for each in messages
        ]
    )


@operation("CloseMadQueue", Http("DELETE", _PATH + "/{id}", 204))
async def close_queue(service: Service, caller: Caller, which: ById) -> Empty:
    """Ends a subscription. Its methods are free for other programs once nobody subscribes to them."""
    if release := service.mads.end(_own(service, caller, which.id)):
        await asyncio.shield(release)
    return Empty()


@operation("GetMadQueue", Http("GET", _PATH + "/{id}"), wrapper="subscription", needs=Standing.USER)
async def get_queue(service: Service, caller: Caller, which: ById) -> MadQueueState:
    """Shows one subscription: its depth, its drops and its noisiest sources."""
    return _view(_find(service, caller, which.id))


@operation("ListMadQueues", Http("GET", _PATH), needs=Standing.USER)
async def list_queues(service: Service, caller: Caller, query: MadQuery) -> MadQueuePage:
    """Lists MAD subscriptions."""

    def keep(each: Subscriber) -> bool:
        return (
            caller.rights.may_see(each.holder.uid)
            and query.device in (None, each.exchange.name)
            and query.holder in (None, each.holder.name)
            and query.state in (None, "device_removed" if each.exchange.is_removed else "active")
        )

    return MadQueuePage.model_validate(
        await pages.oldest_first(caller, service.mads.by_id.values(), query, _view, keep)
    )
