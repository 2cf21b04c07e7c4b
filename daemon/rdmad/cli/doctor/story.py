"""`doctor --job`: what one job held, and what it was refused."""

import time

from rdmad.cli.common import call, list_all
from rdmad.cli.jobs import time_text
from rdmad.diagnosis.checks.refusals import refusals
from rdmad.diagnosis.findings import Finding
from rdmad.protocol.incidents import Incident
from rdmad.protocol.jobs import Job
from rdmad.protocol.text import size_text
from rdmad.protocol.usage import Status


async def of_job(job_id: str) -> tuple[Job, list[str], list[Finding]]:
    job = Job.model_validate((await call("GetJob", id=job_id))["job"])
    status = Status.model_validate((await call("GetStatus"))["status"])
    refused = [Incident.model_validate(each) for each in (await list_all("ListRefusals", job=job.id))["items"]]
    peak = job.peak
    since = f"Job {job.id} ({job.name}, user {job.user or job.uid}) was first seen at {time_text(job.first_seen)}"
    lines = [
        f"{since}, and last at {time_text(job.last_seen)}. It {'is live' if job.state == 'live' else 'has ended'}.",
        f"At most it was seen to hold {peak.qps} QPs, {peak.cqs} CQs, {peak.mrs} memory regions, "
        f"{size_text(peak.pinned_bytes)} of pinned memory and {peak.connections} of rdmad's connections.",
        f"Calls that were refused: {job.refusals or 'none'}.",
    ]
    if handled := sum(each.count for each in refused if each.handled):
        lines.append(f"After {handled} of those it went on, with rdmad's help.")
    if job.refusals > sum(each.count for each in refused):
        lines.append("Not all of them are still kept.")
    if status.tracing == "off" and not status.simulated:
        lines.append(f"Tracing is off now, so some may be missing: {status.tracing_detail}.")
    lines += [f"Tracing does not see: {gap}." for gap in status.tracing_gaps]
    return job, lines, list(refusals(refused, time.time()))
