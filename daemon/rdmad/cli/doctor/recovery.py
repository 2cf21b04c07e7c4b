"""`health --was`: whether a failure is seen to be over, and has not merely been forgotten in a reboot."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rdmad.cli.common import list_all
from rdmad.cli.doctor import evidence
from rdmad.cli.doctor.examination import MAX_THREADS, READ_SECONDS
from rdmad.config.settings import Config
from rdmad.diagnosis.findings import Finding
from rdmad.protocol.devices import Device


async def why_in_doubt(
    line: str, findings: Sequence[Finding], config: Config, captured: Path | None, is_the_daemons: bool
) -> str | None:
    """`findings` are those of a node that seems fit."""
    ids = {each.id for each in findings}
    for each in ids & {"daemon_unresponsive", "port_awaited"}:
        return f"there is the warning {each}"
    node = await evidence.from_sysfs(config, captured, ThreadPoolExecutor(MAX_THREADS), READ_SECONDS)
    if is_the_daemons:
        node.devices = [Device.model_validate(each) for each in (await list_all("ListDevices"))["items"]]
    if not (said := re.match(r"(\w+) (\S+?)( \(and \d+ more\))?: ", line)):
        return "that is no line of rdmactl health's"
    finding_id, subject, has_more = said.groups()
    device = subject.partition("/")[0]
    if finding_id not in ("port_lost", "port_down", "port_slow", "link_flapping"):
        return None if is_the_daemons or finding_id not in ("driver_error", "device_stuck") else "the daemon is away"
    works = any(port.works and subject in (name, each.name) for name, each, port in node.ports())
    if not (works or node.past.cleared_at(device) or node.past.cleared_at(subject) or node.past.is_excused(subject)):
        return f"{subject} does not work"
    saw_it = node.past.earlier_boots or any(
        port.drops for each in node.past.devices.values() for port in each.ports.values()
    )
    if has_more and "port_down" in ids and not (saw_it or node.past.cleared):
        return "more had failed, a port is down, and nothing is remembered"
    return None
