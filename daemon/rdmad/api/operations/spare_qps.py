"""Operations on spare QPs. `Close` frees one."""

from functools import partial

from rdmad.api import views
from rdmad.api.caller import Caller
from rdmad.api.operations.connections import outcome
from rdmad.api.operations.table import operation
from rdmad.api.service import Service
from rdmad.api.views import GrantFields
from rdmad.host import cgroups
from rdmad.protocol.errors import Conflict, NotFound
from rdmad.protocol.reach import Grants, Opening, SpareQpTaking


def _is_limited(cgroup: str) -> bool:
    return bool(cgroups.tightest_limits_over(cgroups.rdma_root(cgroups.ROOT), cgroup))


@operation("OpenSpareQps")
async def open_spare_qps(service: Service, caller: Caller, request: Opening) -> Grants:
    """Asks for QPs to make before they are needed. There are none unless the host has plenty."""
    route = await service.route_to(request.peer, request.reach) if request.peer else None
    holder = await caller.process(service)
    # The kernel counts a spare against a cgroup's limit, and only its holder could take it away.
    if await service.processes.in_thread(holder.uid, partial(_is_limited, holder.facts.place.rdma or "/")):
        return Grants(items=[])
    if not (client := caller.client()):
        raise Conflict("spare QPs are only for a client that has attached")
    spares = service.broker.open_spare_qps(client, request, route, request.reach)
    return Grants.model_validate({"items": [views.grant(spare, "offered") for spare in spares]})


@operation("TakeSpareQp", wrapper="connection")
async def take_spare_qp(service: Service, caller: Caller, taking: SpareQpTaking) -> GrantFields:
    """Makes a spare QP a connection, as `Open` and `Confirm` would. If another port suits the peer better, it fails."""
    route = await service.route_to(taking.peer, taking.reach) if taking.peer else None
    if not (spare := service.books.spare_qps.get(taking.id)):
        raise NotFound(f"there is no spare QP {taking.id}")
    caller.require_owner(spare.holder, f"spare QP {taking.id}")
    service.broker.take_spare_qp(spare, taking, route, taking.reach)
    return await outcome(service, spare)
