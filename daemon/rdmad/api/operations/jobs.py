"""Operations on jobs and incidents."""

import heapq
import time

from rdmad.api import pages
from rdmad.api.caller import Caller
from rdmad.api.operations.table import Http, operation
from rdmad.api.service import Service
from rdmad.broker.processes import holder_name
from rdmad.diagnosis import story
from rdmad.monitor.history import Kept
from rdmad.monitor.jobs import anonymous
from rdmad.policy.rights import Rights, Standing
from rdmad.protocol.base import Empty, Page
from rdmad.protocol.errors import Conflict, Forbidden, NotFound
from rdmad.protocol.identity import is_pattern
from rdmad.protocol.incidents import Incident, IncidentQuery, Kind, RefusedCall
from rdmad.protocol.jobs import ByJobId, Job, JobQuery, Peer
from rdmad.protocol.stories import Story
from rdmad.protocol.traces import RootReport, address_text
from rdmad.protocol.usage import SearchQuery

MAX_PODS_IN_ONE_STORY = 64
LOOKS_FOR_ONE_REPORT_SECONDS = 4  # rdmad-root sends it again after 10.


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


def _shown(job: Job, rights: Rights) -> Job:
    is_anothers = job.first_exit and not rights.may_see(job.first_exit.uid)
    return job.model_copy(update={"first_exit": None}) if is_anothers else job


def _matches(service: Service, caller: Caller, text: str) -> list[Job]:
    """Users share a unit such as cron's. Whoever had an incident in it may see the job, but not whose it now is."""
    rights = caller.rights
    found = [
        _shown(job, rights) if rights.may_see(job.uid) else anonymous(_shown(job, rights))
        for job in service.monitor.jobs.named(text)
        if rights.may_see(job.uid) or service.monitor.incidents.has_any(job.id, rights.uid)
    ]
    if len(found) > (MAX_PODS_IN_ONE_STORY if is_pattern(text) else 1):
        raise Conflict(f"{len(found)} jobs fit {text}, such as {found[-1].id} and {found[-2].id}; give one's id")
    return found


def _is_told(job: Job, item: Incident | Peer, rights: Rights) -> bool:
    """What befell an earlier owner of the id is no part of this job's story."""
    is_earlier = item.time < job.first_seen - story.SAME_START_SECONDS and job.uid not in (None, item.uid)
    return rights.may_see(item.uid) and not is_earlier


def _not_found(caller: Caller, text: str) -> NotFound:
    return NotFound(f"no job {text}{' of yours' * (not caller.rights.sees_all)} has been seen to use RDMA on this host")


@operation("ListJobs", Http("GET", "/v1/jobs"), needs=Standing.USER)
async def list_jobs(service: Service, caller: Caller, query: JobSearch) -> JobPage:
    """Lists the live jobs that have used RDMA, or those that have ended. The oldest come first."""
    if not query.cursor:
        await _refresh(service, caller)
    found = await pages.searched(
        caller,
        service.monitor.jobs.in_state(query.state),
        query,
        lambda kept: _shown(kept.item, caller.rights),
        lambda kept: caller.rights.may_see(kept.item.uid),
        texts=lambda kept: (kept.item.id, kept.item.name, kept.item.user),
        rank=_job_rank,
    )
    return JobPage.model_validate(found)


@operation("GetJob", Http("GET", "/v1/jobs/{id}"), wrapper="job", needs=Standing.USER)
async def get_job(service: Service, caller: Caller, which: ByJobId) -> Job:
    """Shows one job, live or ended."""
    await _refresh(service, caller)
    if not (found := _matches(service, caller, which.id)):
        raise _not_found(caller, which.id)
    if len(found) > 1:
        raise Conflict(f"{len(found)} jobs fit {which.id}; give one's id")
    return found[0]


@operation("GetStory", Http("GET", "/v1/jobs/{id}/story"), wrapper="story", needs=Standing.USER)
async def get_story(service: Service, caller: Caller, which: ByJobId) -> Story:
    """Tells what has befallen one job on this node, and what came first. The id may be a pattern of pods' names."""
    monitor, rights = service.monitor, caller.rights
    await monitor.transfers.read_counters()
    await _refresh(service, caller)
    if not (jobs := _matches(service, caller, which.id)):
        raise _not_found(caller, which.id)
    incidents = [
        kept.item for job in jobs for kept in monitor.incidents.of_job(job.id) if _is_told(job, kept.item, rights)
    ]
    peers = [each for job in jobs for each in monitor.peers.of_job(job.id) if _is_told(job, each, rights)]
    ports = [port for device in service.broker.devices.by_id.values() for port in device.ports.values()]
    addresses = [address_text(None, port.lid) for port in ports]
    addresses += [address_text(gid.address, 0) for port in ports for gid in port.gids]
    findings, status = service.health.findings(rights).findings, service.status.view(rights)
    return story.tell(jobs, incidents, peers, status, findings, filter(None, addresses), time.time())


async def _incidents(service: Service, caller: Caller, query: IncidentSearch, kind: Kind | None) -> object:
    ids = [job.id for job in _matches(service, caller, query.job)] if query.job else []
    groups = [service.monitor.incidents.of_job(each) for each in ids] or [service.monitor.incidents.of_job(query.job)]

    def keep(kept: Kept[Incident]) -> bool:
        incident = kept.item
        is_shown = incident.kind == "node" or caller.rights.may_see(incident.uid)
        return kind in (None, incident.kind) and incident.time >= query.since and is_shown

    return await pages.searched(
        caller,
        heapq.merge(*groups, key=lambda kept: kept.serial),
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
    until = time.monotonic() + LOOKS_FOR_ONE_REPORT_SECONDS
    for trace in report.traces:
        service.monitor.add(trace, await service.monitor.transfers.way_of(trace, until - time.monotonic()))
    return Empty()
