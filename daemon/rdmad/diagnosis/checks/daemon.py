"""What keeps the daemon itself from doing its work."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding, adjusted, is_recent
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.text import age_text
from rdmad.protocol.usage import Fallback, Status


def blind_spots(status: Status) -> Iterator[Finding]:
    if not status.sees_all_processes and not status.simulated:
        text = "rdmad is in a PID namespace of its own, so it lists no holder outside that, and gives those no grant."
        fix = "Run it in the host's: hostPID: true in Kubernetes, or --pid=host for Docker."
        yield Finding("pid_namespace", "warning", "rdmad", text, fix)
    if status.history_error:
        fix = "Make room on that disk, or name another folder with --history-dir."
        yield Finding("history_failing", "warning", "rdmad", f"Jobs and incidents: {status.history_error}.", fix)


def _quotas(node: Snapshot, *, sees_all: bool) -> Iterator[Finding]:
    """A quota may name a user. The node's findings are kept with no details, so that all get the same verdict."""
    hidden = "Only root and the group of the daemon's socket are shown the details."
    for quota in node.quotas:
        fix = "Check this [[quota]] in rdmad's config."
        found = [Finding("quota_doubtful", "warning", quota.subject, warning, fix) for warning in quota.warnings]
        yield from (
            found
            if sees_all
            else (each._replace(subject="host", evidence=hidden) for each in adjusted(found, node.expected))
        )
        if quota.error and sees_all:
            text = f"rdmad cannot write rdma.max: {quota.error}"
            fix = "rdmad-root writes it: see systemctl status rdmad-root."
            yield Finding("cgroup_not_applied", "failure", quota.subject, text, fix, "job")


def _fallbacks(status: Status, now: float) -> Iterator[Finding]:
    latest: dict[str, Fallback] = {}
    for fallback in status.recent_fallbacks:
        if is_recent(fallback.time, now):
            latest.setdefault(fallback.reason, fallback)
    for reason, fallback in latest.items():
        text = f"{fallback.holder} went to TCP {age_text(now - fallback.time)} ago. {fallback.meaning}"
        text += f" Detail: {fallback.detail}"
        yield Finding("recent_fallback", "warning", reason, text, fallback.fix, "job")


def unresponsive(why: str) -> Finding:
    """Only somebody else can find this. A user could bring it about by a flood, so it drains no node."""
    fix = "Read journalctl -u rdmad, and restart it. Open connections go on meanwhile."
    return Finding("daemon_unresponsive", "warning", "rdmad", f"{why}. New connections use TCP.", fix)


def _rule(node: Snapshot) -> Iterator[Finding]:
    if node.storage_failure:
        text = f"The books cannot be stored, so there are no new grants: {node.storage_failure}."
        yield Finding(
            "storage_failing", "warning", "rdmad", text, "Make room on the disk of the daemon's state folder."
        )
    # A user who takes all of a device's QPs can make it rest, so this is no failure.
    for name in node.resting:
        text = "Requests kept failing, and so did the daemon's own small QP. It gets no grants until that works."
        yield Finding("device_resting", "warning", name, text, "Read dmesg for errors of the driver or the firmware.")
    if node.status:
        yield from blind_spots(node.status)
        yield from _quotas(node, sees_all=node.status.shown == "all")
        yield from _fallbacks(node.status, node.now)


IDS = (
    *("daemon_unresponsive", "storage_failing", "device_resting", "pid_namespace", "history_failing"),
    *("quota_doubtful", "cgroup_not_applied", "recent_fallback"),
)
CHECK = Check("the daemon", IDS, _rule, rank=6)
