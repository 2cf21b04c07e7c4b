"""Limits on locked memory: those of holders, and those that jobs will inherit."""

from collections.abc import Iterator

from rdmad.diagnosis import advice
from rdmad.diagnosis.advice import MEMLOCK_FIXES
from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import COMFORTABLE_MEMLOCK_BYTES, NEARLY_FULL, RECENT_SECONDS, Finding
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.connections import SLAB_BYTES
from rdmad.protocol.identity import Launcher, job_of
from rdmad.protocol.text import size_text

# By the name of the process.
LAUNCHER_FIXES = {
    "slurmd": MEMLOCK_FIXES[Launcher.SLURM],
    "pbs_mom": MEMLOCK_FIXES[Launcher.PBS],
    "dockerd": MEMLOCK_FIXES[Launcher.DOCKER],
    "containerd": "Run `systemctl edit containerd.service`, set LimitMEMLOCK=infinity, and restart it.",
    "crio": "Run `systemctl edit crio.service`, set LimitMEMLOCK=infinity, and restart it. Check default_ulimits too.",
}


def _of_holders(node: Snapshot) -> Iterator[Finding]:
    for holder in node.holders:
        limit = holder.memlock_limit_bytes
        is_old = holder.exited_at is not None and holder.exited_at < node.now - RECENT_SECONDS
        if limit is None or is_old or (holder.memlock_exempt and limit >= SLAB_BYTES):
            continue
        pinned = holder.peak.pinned_bytes if holder.exited_at else holder.pinned_bytes
        is_exhausted = limit < SLAB_BYTES or pinned >= NEARLY_FULL * limit
        if is_exhausted or (
            limit < COMFORTABLE_MEMLOCK_BYTES and not holder.exited_at and not (node.status and node.status.simulated)
        ):
            text = f"{holder.command} has a memlock limit of {size_text(limit)}, and pinned {size_text(pinned)}."
            if holder.memlock_exempt:
                text += " Only CAP_IPC_LOCK spares it from the limit."
            else:
                text += " Past the limit, registering memory fails with Cannot allocate memory."
            failing = is_exhausted and not holder.memlock_exempt and not holder.exited_at
            subject = f"{holder.name} (exited)" if holder.exited_at else holder.name
            job = job_of((holder.job_cgroup or "",))
            fix = advice.memlock_fix(job, None if holder.exited_at else holder.pid, node.host.unit_memlock_bytes)
            yield Finding("memlock_low", "failure" if failing else "warning", subject, text, fix, "job")


def _rule(node: Snapshot) -> Iterator[Finding]:
    yield from _of_holders(node)
    for name, limit_bytes in node.host.launcher_memlock_bytes.items():
        if limit_bytes is not None and limit_bytes < COMFORTABLE_MEMLOCK_BYTES:
            text = f"Jobs that {name} starts will inherit a memlock limit of {size_text(limit_bytes)}."
            yield Finding("memlock_low", "warning", name, text, LAUNCHER_FIXES[name], "job")


CHECK = Check("memlock", ("memlock_low",), _rule, rank=9)
