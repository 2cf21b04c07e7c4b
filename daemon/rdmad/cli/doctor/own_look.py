"""`rdmactl health` where the daemon's findings are not all that is needed, or are not to be had."""

import asyncio
import errno
import multiprocessing
import os
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from rdmad.cli.common import call
from rdmad.cli.doctor.examination import Absence, quickly
from rdmad.cli.doctor.recovery import why_in_doubt
from rdmad.cli.doctor.verdict import DAEMON_SECONDS, FIT, UNKNOWN, Verdict, findings_in, verdict_of
from rdmad.config.file import ConfigError, load_config
from rdmad.diagnosis.findings import adjusted
from rdmad.diagnosis.runner import require_known
from rdmad.protocol.errors import Error
from rdmad.runtime.daemon_socket import ANSWER_SECONDS, NoAnswer, NoDaemon

DEADLINE_SECONDS = 2.0  # It leaves time for Python to start, within 3 s in all.
# With --was the node is drained, so no job waits for the answer. A busy node must not stay drained for being slow.
RECOVERY_SECONDS = 40

Judge = Callable[[], Awaitable[Verdict]]


def _why_kept_out(absence: Absence | None) -> NoDaemon | None:
    """A daemon that is there and turns us away may know of a failure. One that hangs has a finding of its own."""
    if isinstance(absence, NoDaemon) and not isinstance(absence, NoAnswer) and absence.errno in (None, errno.EAGAIN):
        return absence
    return None


async def _judge(
    config_path: Path | None, sysfs: Path | None, absence: Absence | None, daemon_seconds: float
) -> tuple[Verdict, bool]:
    """With whether it is the daemon's."""
    if not (config_path or sysfs or absence):
        try:
            page = await asyncio.wait_for(call("ListFindings", scope="node"), daemon_seconds)
            return verdict_of(findings_in(page)), True
        except (NoDaemon, TimeoutError) as error:
            absence = error
    config = load_config(config_path)
    require_known(config.doctor.severity)
    examination = await quickly(config, sysfs, absence, daemon_seconds)
    verdict = verdict_of(adjusted(examination.outcome.findings, config.doctor))
    if verdict.status == FIT and (why := _why_kept_out(examination.absence)):
        return Verdict(UNKNOWN, f"cannot tell: {why}"), False
    return verdict, not (sysfs or examination.absence)


async def _judge_as_asked(
    config_path: Path | None, sysfs: Path | None, clear: str | None, was: str | None, absence: Absence | None
) -> Verdict:
    if clear is not None:
        await call("ClearFindings", subject=None if clear == "all" else clear)
    verdict, is_the_daemons = await _judge(config_path, sysfs, absence, ANSWER_SECONDS if was else DAEMON_SECONDS)
    if was is not None and verdict.status == FIT:
        why = await why_in_doubt(was, verdict.findings, load_config(config_path), sysfs, is_the_daemons)
        if why:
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


def _look_in_time(judge: Judge, seconds: float) -> Verdict:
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
            ours.recv() if ours.poll(seconds) else Verdict(UNKNOWN, "cannot tell: the host did not answer in time")
        )
    except EOFError:
        verdict = Verdict(UNKNOWN, "cannot tell: the check itself failed; run rdmactl doctor")
    os.kill(child, signal.SIGKILL)
    return verdict


def look(config_path: Path | None, sysfs: Path | None, clear: str | None, was: str | None, hangs: bool) -> Verdict:
    """`hangs` says that the daemon has had its time already."""
    judge = partial(_judge_as_asked, config_path, sysfs, clear, was, TimeoutError() if hangs else None)
    return _look_in_time(judge, RECOVERY_SECONDS if was else DEADLINE_SECONDS - hangs * DAEMON_SECONDS)
