"""`rdmactl health`: one line and an exit status, for a scheduler."""

import asyncio
import errno
import multiprocessing
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import click

from rdmad.cli.common import call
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

Judge = Callable[[], Awaitable[tuple[int, str]]]


def _verdict(findings: list[Finding]) -> tuple[int, str]:
    """Its start says most, since Slurm and Kubernetes cut it short."""
    if failures := [each for each in findings if each.makes_unfit]:
        more = f" (and {len(failures) - 1} more)" * (len(failures) > 1)
        return UNFIT, f"{failures[0].id} {failures[0].subject}{more}: {failures[0].evidence}"
    ids = {each.id for each in findings if each.scope == "node"}
    warnings = sorted(ids, key=lambda each: (each != "daemon_unresponsive", each))  # Scripts look for that one.
    return FIT, f"ok, with warnings: {', '.join(warnings)}" if warnings else "ok"


def _why_kept_out(absence: NoDaemon | TimeoutError | None) -> NoDaemon | None:
    """A daemon that is there and turns us away may know of a failure. One that hangs has a finding of its own."""
    if isinstance(absence, NoDaemon) and not isinstance(absence, NoAnswer) and absence.errno in (None, errno.EAGAIN):
        return absence
    return None


async def _judge(config_path: Path | None, sysfs: Path | None, clear: str | None) -> tuple[int, str]:
    if clear is not None:
        await call("ClearFindings", subject=None if clear == "all" else clear)
    absence: NoDaemon | TimeoutError | None = None
    if not (config_path or sysfs):
        try:
            page = FindingPage.model_validate(
                await asyncio.wait_for(call("ListFindings", scope="node"), DAEMON_SECONDS)
            )
            return _verdict([Finding(**each.model_dump()) for each in page.items])
        except (NoDaemon, TimeoutError) as error:
            absence = error
    from rdmad.cli.doctor.examination import quickly  # The usual way has no time to load the checks.
    from rdmad.diagnosis.runner import require_known

    config = load_config(config_path)
    require_known(config.doctor.severity)
    examination = await quickly(config, sysfs, absence, DAEMON_SECONDS)
    status, line = _verdict(adjusted(examination.outcome.findings, config.doctor))
    return (
        (UNKNOWN, f"cannot tell: {why}")
        if status == FIT and (why := _why_kept_out(examination.absence))
        else (status, line)
    )


def _look(judge: Judge, parent: Connection) -> None:
    # Whoever reads our output must not wait for this process.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        parent.send(asyncio.new_event_loop().run_until_complete(judge()))
    except (ConfigError, Error, OSError, ValueError) as error:
        parent.send((UNKNOWN, f"cannot tell: {error}"))
    os._exit(0)


def _look_in_time(judge: Judge) -> tuple[int, str]:
    """In a child, since a process cannot exit while one of its threads is stuck in a driver."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            _look(judge, theirs)
        finally:
            os._exit(1)
    theirs.close()
    try:
        verdict: tuple[int, str] = (
            ours.recv() if ours.poll(DEADLINE_SECONDS) else (UNKNOWN, "cannot tell: the host did not answer in time")
        )
    except EOFError:
        verdict = UNKNOWN, "cannot tell: the check itself failed; run rdmactl doctor"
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
def health(config_path: Path | None, sysfs: Path | None, clear: str | None) -> None:
    """Say in one line, within 3 s, whether this node is fit for jobs. No job's own trouble counts.

    Exits 0 if it is fit, 1 if it is not, and 2 if that cannot be told.
    """
    status, line = _look_in_time(partial(_judge, config_path, sysfs, clear))
    click.echo(printable(line)[:MAX_LINE_CHARACTERS])
    sys.exit(status)
