"""`doctor --job`: one job's story on this node."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from rdmad.cli.common import call, list_all, table
from rdmad.cli.doctor import idle_job
from rdmad.cli.jobs import incident_heading, time_text
from rdmad.diagnosis import story as telling
from rdmad.protocol.devices import Device
from rdmad.protocol.errors import NotFound
from rdmad.protocol.jobs import Job, Peer
from rdmad.protocol.stories import Story, Verdict
from rdmad.protocol.text import printable, size_text
from rdmad.protocol.usage import Status

EVENTS_FOR_PEOPLE = 20
PEERS_FOR_PEOPLE = 16

_STYLES = {"failed": "bold red", "suspect": "bold yellow", "nothing_seen": "bold"}


async def _with_a_look(job_id: str, story: Story | None) -> Story | None:
    devices = [Device.model_validate(each) for each in (await list_all("ListDevices"))["items"]]
    if not (found := await asyncio.to_thread(idle_job.look_at, job_id, devices)) or (story and not found[1]):
        return story
    status = Status.model_validate((await call("GetStatus"))["status"])
    jobs = story.jobs if story else [found[0].model_copy(update={"traced": status.tracing == "on"})]
    return telling.tell(jobs, found[1], [], status, [], story.addresses if story else [], time.time())


async def of_job(job_id: str) -> Story:
    """Raises NotFound."""
    try:
        story = Story.model_validate((await call("GetStory", id=job_id))["story"])
    except NotFound:
        if looked := await _with_a_look(job_id, None):
            return looked
        raise
    is_idle = all(job.state == "live" and not (job.connected_qps or job.peak.qps) for job in story.jobs)
    if is_idle and not story.first_incident:
        with contextlib.suppress(NotFound):
            return await _with_a_look(job_id, story) or story
    return story


def opening(verdict: Verdict, summary: str, detail: str, fix: str) -> list[Text | str]:
    return [Text(printable(f"{verdict}: {summary}"), style=_STYLES[verdict]), f"  {detail}", f"  Fix: {fix}", ""]


def _about(job: Job) -> Iterator[str]:
    who = f"{job.id} ({job.name}, user {job.user or job.uid})"
    seen = f"was first seen at {time_text(job.first_seen)}, and last at {time_text(job.last_seen)}"
    yield f"{who} {seen}. It {'is live' if job.state == 'live' else 'has ended'}."
    peak = job.peak
    counts = {"QPs": peak.qps, "CQs": peak.cqs, "memory regions": peak.mrs, "of rdmad's connections": peak.connections}
    held = [f"{count} {what}" for what, count in counts.items() if count]
    held += [f"{size_text(peak.pinned_bytes)} of pinned memory"] * bool(peak.pinned_bytes)
    if job.connected_qps:
        yield f"QPs that it has connected: {job.connected_qps}."
    if held:
        yield f"At most it was seen to hold {', '.join(held)}."
    elif job.state == "live" and not job.starts:
        yield "It has not been seen to open an RDMA device."


def _timeline(story: Story) -> Iterator[str]:
    events: list[tuple[float, list[str]]] = []
    for each in story.incidents:
        repeats = f" That happened {each.count} times." * (each.count > 1)
        lines = [incident_heading(each), f"  {each.detail}{repeats}{' It went on.' * each.handled}"]
        events.append((each.first_time, lines + [f"  Fix: {each.fix}"] * (not each.handled and each.fix != story.fix)))
    if ended := story.first_exit:
        events.append((ended.time, [f"{time_text(ended.time)} {telling.exit_text(ended)}."]))
    if again := story.started_again:
        events.append((again, [f"{time_text(again)} It was started again, and no trouble has been seen since."]))
    for _, lines in sorted(events)[:EVENTS_FOR_PEOPLE]:
        yield from lines
    if more := story.incidents_left_out + max(0, len(events) - EVENTS_FOR_PEOPLE):
        yield f"{more} more are not shown, some perhaps of earlier starts. See: rdmactl incidents --job"


def _peers_table(peers: list[Peer]) -> Table:
    def row(peer: Peer) -> tuple[object, ...]:
        gid = None if peer.gid_index is None else f"{peer.gid_index} {peer.gid_type or ''}"
        where = f"{peer.device}/{peer.port}", gid, peer.address, peer.peer or "others"
        return *where, peer.mtu, peer.timeout, peer.retry_cnt, peer.qps

    title = f"Peers, the first {PEERS_FOR_PEOPLE} of {len(peers)}" if len(peers) > PEERS_FOR_PEOPLE else "Peers"
    headings = "PORT", "GID", "FROM", "TO", "MTU", "TIMEOUT", "RETRIES", "QPS"
    return table(headings, map(row, peers[:PEERS_FOR_PEOPLE]), title)


def for_people(story: Story) -> Iterator[Table | Text | str]:
    yield from opening(story.verdict, story.summary, story.detail, story.fix)
    yield from (line for job in story.jobs for line in _about(job))
    if timeline := list(_timeline(story)):
        yield from ("", "Timeline", *(f"  {line}" for line in timeline))
    if story.peers:
        yield from ("", _peers_table(story.peers))
    yield from ("", "Unseen", *(f"  {line}" for line in story.unseen))
