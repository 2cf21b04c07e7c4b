"""`rdmactl health`: one line and an exit status, for a scheduler."""

import asyncio
import errno
import multiprocessing
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import click

from rdmad.cli.common import call, json_option, print_json
from rdmad.config.file import DEFAULT_PATH, ConfigError, load_config
from rdmad.diagnosis.findings import Finding, adjusted
from rdmad.protocol.errors import Error
from rdmad.protocol.findings import FindingPage
from rdmad.protocol.text import printable
from rdmad.runtime.daemon_socket import NoAnswer, NoDaemon

FIT, UNFIT, UNKNOWN = 0, 1, 2
# Both leave time for Python to start, within 3 s in all.
DAEMON_SECONDS = 0.8
DEADLINE_SECONDS = 2.0
MAX_LINE_CHARACTERS = 240


class Verdict(NamedTuple):
    status: int
    line: str
    findings: Sequence[Finding] = ()


Judge = Callable[[], Awaitable[Verdict]]


def _verdict(findings: list[Finding]) -> Verdict:
    """Its start says most, since Slurm and Kubernetes cut it short. So a port's name comes before a count of ports."""
    of_node = [each for each in findings if each.scope == "node"]
    if failures := sorted((each for each in of_node if each.makes_unfit), key=lambda each: each.id == "ports_missing"):
        others = {each.subject for each in failures if each.id != "ports_missing"} - {failures[0].subject}
        more = f" (and {len(others)} more)" * bool(others)
        return Verdict(UNFIT, f"{failures[0].id} {failures[0].subject}{more}: {failures[0].evidence}", of_node)
    warnings = sorted({each.id for each in of_node}, key=lambda each: (each != "daemon_unresponsive", each))
    return Verdict(FIT, f"ok, with warnings: {', '.join(warnings)}" if warnings else "ok", of_node)


def _why_kept_out(absence: NoDaemon | TimeoutError | None) -> NoDaemon | None:
    """A daemon that is there and turns us away may know of a failure. One that hangs has a finding of its own."""
    if isinstance(absence, NoDaemon) and not isinstance(absence, NoAnswer) and absence.errno in (None, errno.EAGAIN):
        return absence
    return None


async def _judge(config_path: Path | None, sysfs: Path | None) -> tuple[Verdict, bool]:
    """With whether it is the daemon's."""
    absence: NoDaemon | TimeoutError | None = None
    if not (config_path or sysfs):
        try:
            page = FindingPage.model_validate(
                await asyncio.wait_for(call("ListFindings", scope="node"), DAEMON_SECONDS)
            )
            return _verdict([Finding(**each.model_dump()) for each in page.items]), True
        except (NoDaemon, TimeoutError) as error:
            absence = error
    from rdmad.cli.doctor.examination import quickly  # The usual way has no time to load the checks.
    from rdmad.diagnosis.runner import require_known

    config = load_config(config_path)
    require_known(config.doctor.severity)
    examination = await quickly(config, sysfs, absence, DAEMON_SECONDS)
    verdict = _verdict(adjusted(examination.outcome.findings, config.doctor))
    if verdict.status == FIT and (why := _why_kept_out(examination.absence)):
        return Verdict(UNKNOWN, f"cannot tell: {why}"), False
    return verdict, not (sysfs or examination.absence)


async def _judge_as_asked(config_path: Path | None, sysfs: Path | None, clear: str | None, was: str | None) -> Verdict:
    if clear is not None:
        await call("ClearFindings", subject=None if clear == "all" else clear)
    verdict, is_the_daemons = await _judge(config_path, sysfs)
    if was is not None and verdict.status == FIT:
        from rdmad.cli.doctor.recovery import why_in_doubt

        if why := await why_in_doubt(was, verdict.findings, load_config(config_path), sysfs, is_the_daemons):
            return verdict._replace(status=UNKNOWN, line=f"cannot tell that it has recovered: {why}")
    return verdict


def _look(judge: Judge, parent: Connection) -> None:
    # Whoever reads our output must not wait for this process.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        parent.send(asyncio.new_event_loop().run_until_complete(judge()))
    except (ConfigError, Error, OSError, ValueError) as error:
        parent.send(Verdict(UNKNOWN, f"cannot tell: {error}"))
    os._exit(0)


def _look_in_time(judge: Judge) -> Verdict:
    """In a child, since a process cannot exit while one of its threads is stuck in a driver."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            _look(judge, theirs)
        finally:
            os._exit(1)
    theirs.close()
    try:
        verdict: Verdict = (
            ours.recv()
            if ours.poll(DEADLINE_SECONDS)
            else Verdict(UNKNOWN, "cannot tell: the host did not answer in time")
        )
    except EOFError:
        verdict = Verdict(UNKNOWN, "cannot tell: the check itself failed; run rdmactl doctor")
    os.kill(child, signal.SIGKILL)
    return verdict


@click.command()
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help=f"Default: the daemon's, or with no daemon {DEFAULT_PATH}.",
)
@click.option("--sysfs", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Examine a captured tree.")
@click.option(
    "--clear", metavar="SUBJECT", help="First forget the losses, flaps and errors of a DEVICE, a DEVICE/PORT, or all."
)
@click.option("--was", metavar="LINE", help="Exit 0 only on evidence that what this earlier line said is over.")
@json_option
def health(config_path: Path | None, sysfs: Path | None, clear: str | None, was: str | None, as_json: bool) -> None:
    """Say in one line, within 3 s, whether this node is fit for jobs. No job's own trouble counts.

    Exits 0 if it is fit, 1 if it is not, and 2 if that cannot be told.
    """
    status, line, findings = _look_in_time(partial(_judge_as_asked, config_path, sysfs, clear, was))
    if as_json:
        verdict = ("fit", "unfit", "unknown")[status]
        print_json({"verdict": verdict, "line": line, "findings": [each._asdict() for each in findings]})
    else:
        click.echo(printable(line)[:MAX_LINE_CHARACTERS])
    sys.exit(status)
