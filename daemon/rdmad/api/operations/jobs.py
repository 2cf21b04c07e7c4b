"""Operations on jobs and incidents."""

from rdmad.api import pages
from rdmad.api.caller import Caller
from rdmad.api.operations.table import Http, operation
from rdmad.api.service import Service
from rdmad.broker.processes import holder_name
from rdmad.monitor.history import Kept
from rdmad.policy.rights import Standing
from rdmad.protocol.base import Empty, Page
from rdmad.protocol.errors import Conflict, Forbidden, NotFound
from rdmad.protocol.incidents import Incident, IncidentQuery, Kind, RefusedCall
from rdmad.protocol.jobs import ByJobId, Job, JobQuery
from rdmad.protocol.traces import RootReport
from rdmad.protocol.usage import SearchQuery


class JobSearch(JobQuery, SearchQuery):
    pass


class IncidentSearch(IncidentQuery, SearchQuery):
    pass


class JobPage(Page[Job]):
    pass


class IncidentPage(Page[Incident]):
    pass


class RefusalPage(Page[RefusedCall]):
    pass


def _job_rank(kept: Kept[Job]) -> tuple[float, ...]:
    job = kept.item
    return (job.last_seen,) if job.state == "ended" else (job.pinned_bytes, job.qps, kept.serial)


async def _refresh(service: Service, caller: Caller) -> None:
    monitor = service.monitor
    await monitor.census.refresh()
    await caller.turn()
    await monitor.jobs.update(monitor.census.entries())
    await caller.turn()


def _find(service: Service, caller: Caller, text: str) -> Job | None:
    """Users share a unit such as cron's. Whoever was refused in it may see the job, but not whose it now is."""
    rights = caller.rights
    found = [
        job if rights.may_see(job.uid) else job.model_copy(update={"name": "", "user": None, "uid": None})
        for job in service.monitor.jobs.named(text)
        if rights.may_see(job.uid) or service.monitor.incidents.has_any(job.id, rights.uid)
    ]
    if len(found) > 1:
        raise Conflict(f"{len(found)} jobs fit {text}, such as {found[-1].id} and {found[-2].id}; give one's id")
    return found[0] if found else None


@operation("ListJobs", Http("GET", "/v1/jobs"), needs=Standing.USER)
async def list_jobs(service: Service, caller: Caller, query: JobSearch) -> JobPage:
    """Lists the live jobs that have used RDMA, or those that have ended. The oldest come first."""
    if not query.cursor:
        await _refresh(service, caller)
    found = await pages.searched(
        caller,
        service.monitor.jobs.in_state(query.state),
        query,
        lambda kept: kept.item,
        lambda kept: caller.rights.may_see(kept.item.uid),
        texts=lambda kept: (kept.item.id, kept.item.name, kept.item.user),
        rank=_job_rank,
    )
    return JobPage.model_validate(found)


@operation("GetJob", Http("GET", "/v1/jobs/{id}"), wrapper="job", needs=Standing.USER)
async def get_job(service: Service, caller: Caller, which: ByJobId) -> Job:
    """Shows one job, live or ended."""
    await _refresh(service, caller)
    if not (job := _find(service, caller, which.id)):
        whose = "" if caller.rights.sees_all else " of yours"
        raise NotFound(f"no job {which.id}{whose} has been seen to use RDMA on this host")
    return job


async def _incidents(service: Service, caller: Caller, query: IncidentSearch, kind: Kind | None) -> object:
    job = _find(service, caller, query.job) if query.job else None

    def keep(kept: Kept[Incident]) -> bool:
        incident = kept.item
        return kind in (None, incident.kind) and incident.time >= query.since and caller.rights.may_see(incident.uid)

    return await pages.searched(
        caller,
        service.monitor.incidents.of_job(job.id if job else query.job),
        query,
        lambda kept: dict(kept.item),
        keep,
        texts=lambda kept: (kept.item.job, kept.item.command, kept.item.user, kept.item.cause, kept.item.device),
        rank=lambda kept: (kept.item.time,),
    )


@operation("ListIncidents", Http("GET", "/v1/incidents"), needs=Standing.USER)
async def list_incidents(service: Service, caller: Caller, query: IncidentSearch) -> IncidentPage:
    """Lists what has gone wrong, in any program. The oldest come first."""
    return IncidentPage.model_validate(await _incidents(service, caller, query, None))


@operation("ListRefusals", Http("GET", "/v1/refusals"), needs=Standing.USER)
async def list_refusals(service: Service, caller: Caller, query: IncidentSearch) -> RefusalPage:
    """Lists the incidents of the kind `refused`: verbs calls that failed for want of something."""
    return RefusalPage.model_validate(await _incidents(service, caller, query, "refused"))


@operation("ReportFromRoot")
async def report_from_root(service: Service, caller: Caller, report: RootReport) -> Empty:
    """For rdmad-root: the state of its tracing, and what it has seen."""
    if not caller.peer or caller.peer.uid != 0:
        raise Forbidden("only root may report what the kernel has refused")
    service.root.on_report(report, holder_name(caller.peer.pid), caller.is_gone)
    for trace in report.traces:
        service.monitor.add(trace)
    return Empty()
