"""`jobs`, `incidents` and `refusals`."""

import re
import time
from datetime import datetime

import click
from rich.table import Table
from rich.text import Text

from rdmad.cli.common import ROWS_FOR_PEOPLE, Row, call, cut_table_note, list_all, run_async, show, table
from rdmad.cli.json_output import json_option, print_json
from rdmad.diagnosis.checks.refusals import who_was_refused
from rdmad.protocol.identity import short_id
from rdmad.protocol.incidents import Incident
from rdmad.protocol.text import printable, size_text
from rdmad.protocol.usage import Status

INCIDENTS_FOR_PEOPLE = 20

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def time_text(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def jobs_table(found: list[Row], most: int, *, ended: bool = False) -> Table:
    def row(job: Row) -> tuple[object, ...]:
        source = job["peak"] if ended else job
        counts = (source[key] for key in ("connections", "qps", "cqs", "mrs"))
        last = time_text(job["last_seen"]) if ended else size_text(job["peak"]["pinned_bytes"])
        who = short_id(job["id"]), job["name"], job["user"] or job["uid"]
        return *who, *counts, size_text(source["pinned_bytes"]), job["refusals"], last

    ordered = sorted(found, key=lambda job: job["last_seen"] if ended else (job["pinned_bytes"], job["qps"]))[::-1]
    headings = (
        "JOB",
        "NAME",
        "USER",
        "CONNS",
        "QPS",
        "CQS",
        "MRS",
        "PINNED",
        "REFUSALS",
        "LAST SEEN" if ended else "PEAK",
    )
    return table(headings, map(row, ordered[:most]), "Ended, with their peaks" if ended else None)


@click.command()
@click.option("--ended", is_flag=True, help="Those that have ended, with their peaks.")
@json_option
@run_async
async def jobs(ended: bool, as_json: bool) -> None:
    """Show the jobs that use RDMA: Slurm and PBS jobs, pods, containers and systemd units."""
    page = await list_all("ListJobs", state="ended" if ended else "live")
    if as_json:
        print_json(page)
    elif not page["items"]:
        show("No job has ended." if ended else "No job is using RDMA. For those that are gone: --ended")
    else:
        show(jobs_table(page["items"], ROWS_FOR_PEOPLE, ended=ended), *cut_table_note(page))


def incident_heading(incident: Incident) -> str:
    who = "this node" + " (simulated)" * incident.simulated if incident.kind == "node" else who_was_refused(incident)
    return f"{time_text(incident.first_time)} {incident.cause}{' (not certain)' * (not incident.certain)}: {who}"


def _paragraph(incident: Incident) -> list[Text | str]:
    repeats = f" That happened {incident.count} times, last at {time_text(incident.time)}." * (incident.count > 1)
    outcome = "The program went on." if incident.handled else f"Fix: {incident.fix}"
    heading = Text(printable(incident_heading(incident)), style="bold")
    return [heading, f"  {incident.detail}{repeats}", f"  {outcome}", ""]


class When(click.ParamType[float]):
    name = "WHEN"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if ago := re.fullmatch(r"([0-9]{1,9})\s*([smhd])", value):
            return time.time() - int(ago[1]) * _SECONDS[ago[2]]
        try:
            return datetime.fromisoformat(value).timestamp()
        except (ValueError, OverflowError):
            self.fail("should be like 12h, 30m, 2d or 2026-12-30T03:00", param, ctx)


async def _list(method: str, what: str, job: str | None, since: float | None, as_json: bool) -> None:
    page = await list_all(method, job=job, since=since)
    if as_json:
        print_json(page)
        return
    latest = sorted(map(Incident.model_validate, page["items"]), key=lambda each: each.time)[-INCIDENTS_FOR_PEOPLE:]
    show(*(part for each in sorted(latest, key=lambda each: each.first_time) for part in _paragraph(each)))
    if not latest:
        show(f"No {what} is recorded{f' for {job}' if job else ''}.")
    elif len(latest) < page["total"]:
        show(f"The latest {len(latest)} of {page['total']} are shown. Use --job, or --json for all.")
    status = Status.model_validate((await call("GetStatus"))["status"])
    if status.tracing == "off" and not status.simulated:
        show(f"Tracing is off: {status.tracing_detail}.")
    show(*(f"Tracing does not see: {gap}." for gap in status.tracing_gaps))


_job_option = click.option("--job", metavar="ID", help="Such as slurm:106, or a pod's NAMESPACE/NAME.")


@click.command()
@_job_option
@click.option("--since", type=When(), help="Such as 12h or 2026-12-30T03:00.")
@json_option
@run_async
async def incidents(job: str | None, since: float | None, as_json: bool) -> None:
    """Show what has gone wrong, oldest first, with the cause and the fix."""
    await _list("ListIncidents", "incident", job, since, as_json)


@click.command()
@_job_option
@json_option
@run_async
async def refusals(job: str | None, as_json: bool) -> None:
    """Show the verbs calls that failed for want of something, in any program, with the cause and the fix."""
    await _list("ListRefusals", "refusal", job, None, as_json)
