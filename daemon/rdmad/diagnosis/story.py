"""A job's story on one node: which of all that befell it came first, and how sure that is."""

from collections.abc import Iterable, Sequence

from rdmad.diagnosis.causes.resources import UNKNOWN
from rdmad.diagnosis.findings import Finding
from rdmad.protocol.identity import short_id
from rdmad.protocol.incidents import Incident
from rdmad.protocol.jobs import Exit, Job, Peer
from rdmad.protocol.reasons import Reason
from rdmad.protocol.stories import Story, Verdict
from rdmad.protocol.usage import Status

MAX_INCIDENTS_TOLD = 100
MAX_PEERS_TOLD = 512
# A start this soon after trouble may be a late rank of the same launch.
SAME_START_SECONDS = 5
# A port's fall is noticed up to this much later than what it causes.
PORT_LAG_SECONDS = 3
# A process that dies of a failed transfer is gone before the counters are read.
COUNTER_LAG_SECONDS = 1
# A job has outlived an incident if nothing else went wrong for this long. A peer's retries take half a minute.
OUTLIVED_SECONDS, OUTLIVED_CALL_SECONDS = 120, 30

# Libraries try these, and do without: a GPU's memory, a constant buffer, a GID, an address that has no RDMA.
MAY_BE_TRIES = ("ibv_reg_mr", "mlx5dv_devx_umem_reg", "ibv_create_ah", "rdma_resolve_addr")
CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")


def is_violent(ended: Exit) -> bool:
    """A program that has met an error exits or aborts, and one that is asked to stop gets SIGTERM."""
    return ended.signal in ("SIGKILL", *CRASHES)


def is_hard(incident: Incident) -> bool:
    """A QP has failed, or could not be connected. A program may take any other incident in its stride."""
    is_of_a_qp = incident.kind == "transfer_failed" or (bool(incident.peer) and incident.call not in MAY_BE_TRIES)
    return incident.certain and is_of_a_qp


def is_outlived(incident: Incident, seconds_to_trouble: float) -> bool:
    """`seconds_to_trouble` is from its last repeat to the first hard incident or bad exit."""
    most = OUTLIVED_SECONDS if incident.kind == "transfer_failed" else OUTLIVED_CALL_SECONDS
    return not is_hard(incident) and seconds_to_trouble > most


def exit_text(ended: Exit) -> str:
    how = f"was killed by {ended.signal}" if ended.signal else f"exited with status {ended.status}"
    return f"{ended.command} (pid {ended.pid}) {how}"


def _exit_fix(ended: Exit) -> str:
    if ended.signal == "SIGKILL":
        return "See who killed it: dmesg names the OOM killer, and a launcher does it once another rank has failed."
    return "Read its output or its core dump. If it ran on other nodes too, add --nodes."


def _last_start_with_trouble(jobs: Sequence[Job], times: list[float]) -> float:
    starts = (start for job in jobs for start in job.starts if start <= max(times, default=start))
    apart = [start for start in starts if not any(start - SAME_START_SECONDS < at < start for at in times)]
    return max(apart, default=0) if len(jobs) == 1 else 0


def first_of(incidents: list[Incident], ended: Exit | None) -> Incident | None:
    """Flushes and timeouts are effects, of a port's fall or of a process's death."""
    hard = [each.first_time for each in incidents if is_hard(each)] + (
        [ended.time] if ended and is_violent(ended) else []
    )
    incidents = [each for each in incidents if not is_outlived(each, min(hard, default=0) - each.time)]
    if not incidents:
        return None
    near = [each for each in incidents if each.first_time <= incidents[0].first_time + PORT_LAG_SECONDS]
    first = min(near, key=lambda each: (each.cause != Reason.PORT_DOWN, each.cause == UNKNOWN))
    lag = PORT_LAG_SECONDS if first.cause == Reason.PORT_DOWN else 0 if first.call else COUNTER_LAG_SECONDS
    return None if ended and is_violent(ended) and ended.time + lag < first.first_time else first


def _with_acs(incident: Incident, findings: Iterable[Finding]) -> Incident:
    """With GPUDirect, ACS shows as a local protection error, or as a count of failed requests."""
    for finding in findings if (incident.kind, incident.cause) == ("transfer_failed", UNKNOWN) else ():
        if (finding.id, finding.subject) == ("acs_enabled", incident.device):
            fix = f"See the finding acs_enabled on {finding.subject}, which can cause this. {finding.fix}"
            return incident.model_copy(update={"fix": f"{fix} Else: {incident.fix}"})
    return incident


def _unseen(jobs: Sequence[Job], status: Status, peers: Sequence[Peer]) -> list[str]:
    unseen = [f"Tracing does not see: {gap}." for gap in status.tracing_gaps]
    if status.tracing == "off" and not status.simulated:
        unseen.append(f"Tracing is off now: {status.tracing_detail}.")
    if not all(job.traced for job in jobs):
        unseen.append("The tracer has not seen this job, so its failed calls, its peers and its end may be missing.")
    if not all(job.preloaded for job in jobs):
        unseen.append("Its failed completions: only `rdmactl run` sees those. The ports' counters stand in for them.")
    if more := sum(job.connected_qps for job in jobs) - sum(each.qps for each in peers if each.peer):
        unseen.append(f"The peers of {more} of its QPs, which are not kept.")
    return [*unseen, "The other nodes, and the switches between them."]


def _has_failed_of(first: Incident, ended: Exit | None, jobs: Sequence[Job]) -> bool:
    if ended:
        return not is_outlived(first, ended.time - first.time)
    went_on = any((job.last_good_end or 0) > first.time or (job.state == "live" and not is_hard(first)) for job in jobs)
    return first.certain and not went_on


def _verdict(jobs: Sequence[Job], first: Incident | None, ended: Exit | None) -> tuple[Verdict, str, str, str]:
    name = f"Job {short_id(jobs[0].id)}" if len(jobs) == 1 else f"The job of {len(jobs)} pods"
    if first and _has_failed_of(first, ended, jobs):
        cause = f"{'The' if first.certain else 'The likely'} first cause is {first.cause}"
        return "failed", f"{name} failed. {cause}.", first.detail, first.fix
    if first:
        return "suspect", f"{name} may have been harmed by {first.cause}.", first.detail, first.fix
    if ended and is_violent(ended):
        detail = f"{exit_text(ended)}, before anything was seen to fail in RDMA."
        return "suspect", f"{name} lost a process.", detail, _exit_fix(ended)
    detail = f"{exit_text(ended)}." if ended else "That does not show that all went well: see what was unseen."
    fix = _exit_fix(ended) if ended else "If it ran on other nodes too, add --nodes."
    return "nothing_seen", f"{name}: no RDMA failure was seen on this node.", detail, fix


def tell(
    jobs: Sequence[Job],
    incidents: Iterable[Incident],
    peers: Sequence[Peer],
    status: Status,
    findings: Sequence[Finding],
    addresses: Iterable[str],
    now: float,
) -> Story:
    kept = sorted((_with_acs(each, findings) for each in incidents), key=lambda each: each.first_time)
    exits = [job.first_exit for job in jobs if job.first_exit]
    times = [at for each in kept if not each.handled for at in (each.first_time, each.time)]
    times += [each.time for each in exits]
    started = _last_start_with_trouble(jobs, times)
    told = [each for each in kept if each.time >= started]
    ended = min((each for each in exits if each.time >= started), key=lambda each: each.time, default=None)
    first = first_of([each for each in told if not each.handled], ended)
    verdict, summary, detail, fix = _verdict(jobs, first, ended)
    shown = sorted(told, key=lambda each: each.handled)[:MAX_INCIDENTS_TOLD]
    again = max((start for job in jobs for start in job.starts), default=0)
    return Story(
        verdict=verdict,
        summary=summary,
        detail=detail,
        fix=fix,
        first_incident=first,
        first_exit=ended,
        started=started,
        started_again=again if times and again > max(times) else None,
        jobs=list(jobs),
        incidents=sorted(shown, key=lambda each: each.first_time),
        incidents_left_out=len(kept) - len(shown),
        peers=[each for each in peers if each.time >= started][:MAX_PEERS_TOLD],
        unseen=_unseen(jobs, status, peers[:MAX_PEERS_TOLD]),
        addresses=sorted({*addresses, *(each.address for each in peers if each.address)}),
        time=now,
    )
