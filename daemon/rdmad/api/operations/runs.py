"""Operations for the preload library of `rdmactl run`. A process can speak only for itself."""

import asyncio
import errno
import math

from rdmad.api.caller import Caller
from rdmad.api.operations.table import operation
from rdmad.api.service import Service
from rdmad.broker.records import Run
from rdmad.monitor import own_reports
from rdmad.policy import leases
from rdmad.policy.rights import Standing
from rdmad.protocol.errors import Conflict
from rdmad.protocol.runs import (
    AskedQp,
    PriceRequest,
    Prices,
    QpLimits,
    RunChanges,
    RunFailure,
    RunLease,
    RunLine,
    RunStart,
)

# What other programs have freed, or have leased and not used, comes back within two of their batches.
WAIT_FOR_OTHERS_SECONDS = 0.6
WAIT_AT_MOST_EVERY_SECONDS = 5


def _live_run(caller: Caller) -> Run:
    if not caller.run or caller.run.has_ended:
        raise Conflict("this socket has no run; call RunJoin first")
    return caller.run


@operation("RunJoin", needs=Standing.USER)
async def run_join(service: Service, caller: Caller, start: RunStart) -> RunLease:
    """For `rdmactl run`: starts the caller's books anew, until this socket closes. It sees to its memlock limit."""
    holder = await caller.process(service, fresh=True)
    caller.run = service.broker.runs.start(holder, start.run)
    service.monitor.note_success(own_reports.arrival(holder.pid, holder.uid, holder.facts), preloaded=True)
    return service.broker.runs.lease(caller.run)


@operation("RunLimits", needs=Standing.USER)
async def run_limits(service: Service, caller: Caller, qp: AskedQp) -> QpLimits:
    """For `rdmactl run`: gives the limits and floors for a QP of this size."""
    return service.broker.runs.limits(qp)


@operation("RunPrices", needs=Standing.USER)
async def run_prices(service: Service, caller: Caller, qp: PriceRequest) -> Prices:
    """For `rdmactl run`: gives what quotas count for each of a QP's rungs."""
    return Prices(prices=service.broker.runs.prices(qp))


@operation("RunReport", needs=Standing.USER)
async def run_report(service: Service, caller: Caller, changes: RunChanges) -> RunLease:
    """For `rdmactl run`: enters what the program has made and freed, and leases what it needs of its quotas."""
    holder, runs = await caller.process(service), service.broker.runs
    if sum(each.size_bytes for each in changes.regions) > (holder.facts.memlock_bytes or math.inf):
        holder = await caller.process(service, fresh=True)  # It may have raised its limit.
    runs.report(run := _live_run(caller), changes)
    if any(made.errno for made in changes.made):
        for number in (errno.ENOMEM, errno.EINVAL):
            service.monitor.incidents.note_report(holder, "create_qp", number)
    lease, now = runs.lease(run, changes.need, optional=changes.optional), service.books.clock()
    if lease.refused and not changes.optional and leases.is_shared(holder.account) and now >= run.may_wait_at:
        run.may_wait_at = now + WAIT_AT_MOST_EVERY_SECONDS
        with leases.waiting_for_others(holder.account):
            await asyncio.sleep(WAIT_FOR_OTHERS_SECONDS)
        lease = runs.lease(_live_run(caller), changes.need)
    return lease


@operation("RunFailed", needs=Standing.USER)
async def run_failed(service: Service, caller: Caller, failure: RunFailure) -> RunLine:
    """For `rdmactl run`: records a call of the caller's that has failed, and gives its cause and its fix."""
    holder = await caller.process(service, fresh=True)
    if failure.handled and failure.path:
        retried = own_reports.arrival(holder.pid, holder.uid, holder.facts).model_copy(update={"path": failure.path})
        service.monitor.note_retry(retried)
        return RunLine(line="")
    if failure.handled:
        service.monitor.incidents.note_report(holder, failure.call.removeprefix("ibv_"), failure.errno)
        return RunLine(line="")
    over_quota = _live_run(caller).last_refusal if failure.met_quota else None
    trace = await own_reports.trace_of(failure, holder, service.broker.devices.named(failure.device))
    way = await service.monitor.transfers.way_of(trace)
    return RunLine(line=service.monitor.add_own(trace, over_quota, way, could_be_elastic=failure.elastic))
