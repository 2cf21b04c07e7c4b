"""Gets the node's findings from the daemon, or makes the checks itself. `doctor` adds those of its own shell."""

import asyncio
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rdmad.cli.common import call, list_all
from rdmad.cli.doctor import evidence
from rdmad.config.settings import Config
from rdmad.diagnosis import runner
from rdmad.diagnosis.checks import daemon, shell
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.runner import Outcome
from rdmad.diagnosis.snapshot import Shell, Snapshot
from rdmad.host import process
from rdmad.monitor import host_readers
from rdmad.monitor.host_readers import LIVE, OF_JOBS, OF_THE_NODE, Reader, Roots
from rdmad.monitor.host_reading import HostReading
from rdmad.protocol.devices import Device
from rdmad.protocol.findings import FindingPage
from rdmad.protocol.usage import Status
from rdmad.runtime.daemon_socket import NoAnswer, NoDaemon

READ_SECONDS = 20
# For `health`, after a daemon that hangs has had its share of the time.
QUICK_DEVICES_SECONDS = 0.6
QUICK_READ_SECONDS = 0.3
MAX_THREADS = 64

Absence = NoDaemon | TimeoutError


@dataclass
class Examination:
    outcome: Outcome
    source: str
    node: Snapshot
    absence: Absence | None = None  # Why the daemon was not the source.


async def from_daemon(config: Config) -> Snapshot:
    """Only its devices and its status."""
    status = Status.model_validate((await call("GetStatus"))["status"])
    devices = [Device.model_validate(each) for each in (await list_all("ListDevices"))["items"]]
    return Snapshot(time.time(), config.doctor, devices, status=status)


async def _ask(config: Config, *, with_jobs: bool) -> Outcome:
    expected = config.doctor.model_dump(include={"expect_ports", "expect_rate_gbps", "port"})
    page = FindingPage.model_validate(await call("Examine", **expected, with_jobs=with_jobs))
    return Outcome([Finding(**each.model_dump()) for each in page.items], page.left_out)


async def read_host(node: Snapshot, roots: Roots, readers: Iterable[Reader], timeout_seconds: float) -> None:
    await (reading := HostReading(roots)).refresh(readers, node, timeout_seconds)
    node.host, node.unread = reading.host, reading.unread


async def _watch_counters(node: Snapshot, roots: Roots, interval_seconds: float) -> None:
    from rdmad.monitor.readings import Readings

    if not any(roots.folders(node.devices)):
        return
    readings = Readings(roots)
    await readings.take(node)
    await asyncio.sleep(interval_seconds)
    await readings.take(node)
    node.counters, node.pauses = readings.counters, readings.pauses
    node.stuck_devices = sorted(readings.times_stuck)


def _checked_here(node: Snapshot, absence: Absence | None) -> Outcome:
    outcome = runner.run(node)
    if isinstance(absence, NoAnswer | TimeoutError):
        outcome.findings.append(daemon.unresponsive("The daemon takes calls, and gives no answer"))
    return outcome


def _with_this_shell(outcome: Outcome, node: Snapshot, roots: Roots) -> Outcome:
    """One of the shell's findings is left out where the node's say as much."""
    memlock_bytes = process.read_facts(os.getpid()).memlock_bytes if roots.proc and node.devices else None
    node.shell = Shell(memlock_bytes, node.host.verbs, node.counters)
    own, known = runner.run(node, [shell.CHECK]), {each[:3] for each in outcome.findings}
    return Outcome(
        [*outcome.findings, *(each for each in own.findings if each[:3] not in known)],
        [*outcome.left_out, *(each for each in own.left_out if each not in outcome.left_out)],
    )


async def thoroughly(config: Config, captured: Path | None, interval_seconds: float) -> Examination:
    roots, absence = evidence.roots_of(captured), None
    if not captured:
        try:
            node, outcome = await from_daemon(config), await _ask(config, with_jobs=True)
        except NoDaemon as error:
            absence = error
        else:
            roots = Roots() if (is_simulated := bool(node.status and node.status.simulated)) else LIVE
            await _watch_counters(node, roots, interval_seconds)
            await read_host(node, roots, [host_readers.verbs], READ_SECONDS)
            return Examination(
                _with_this_shell(outcome, node, roots), f"the daemon{' (simulated)' * is_simulated}", node
            )
    node = await evidence.from_host(config, captured)
    await _watch_counters(node, roots, interval_seconds)
    await read_host(node, roots, (*OF_THE_NODE, *OF_JOBS), READ_SECONDS)
    source = f"the captured tree {captured}" if captured else f"the host alone ({absence})"
    return Examination(_with_this_shell(_checked_here(node, absence), node, roots), source, node, absence)


async def quickly(config: Config, captured: Path | None, absence: Absence | None, daemon_seconds: float) -> Examination:
    """Only the node's checks. `absence` is why the daemon need not be asked. Raises TimeoutError if a device hangs."""
    try:
        if not (captured or absence):
            outcome = await asyncio.wait_for(_ask(config, with_jobs=False), daemon_seconds)
            return Examination(outcome, "the daemon", Snapshot(time.time(), config.doctor, []))
    except (NoDaemon, TimeoutError) as error:
        absence = error
    threads = ThreadPoolExecutor(MAX_THREADS, "rdmad-devices")
    node = await evidence.from_sysfs(config, captured, threads, QUICK_DEVICES_SECONDS)
    await read_host(node, evidence.roots_of(captured), OF_THE_NODE, QUICK_READ_SECONDS)
    outcome = _checked_here(node, absence)
    outcome.findings.extend(node.past.failures)
    return Examination(outcome, "the host alone", node, absence)
