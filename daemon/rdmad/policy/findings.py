"""What the checks find. Ids are stable, since configs name findings by them."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from rdmad.protocol.findings import Scope, Severity

RECENT_SECONDS = 900
CLOCK_SLACK_SECONDS = 60
COMFORTABLE_MEMLOCK_BYTES = 256 << 20
NEARLY_FULL = 0.9

FINDING_IDS = (
    *("acs_enabled", "budget_low", "cgroup_limit", "cgroup_not_applied", "congested", "counter_saturated"),
    *("daemon_unresponsive", "device_permission", "device_resting", "device_stuck", "driver_error", "errors_rising"),
    *("firmware_mixed", "gid_index_differs", "gid_missing", "gid_not_routable", "headroom_low", "history_failing"),
    *("link_flapping", "memlock_low", "memory_fragmented", "module_missing", "mtu_mismatch", "mtu_small"),
    *("netns_exclusive", "no_device", "path_mtu", "pause_storm", "pcie_degraded", "pcie_errors"),
    *("peer_memory_missing", "pid_namespace", "port_down", "port_lost", "port_slow", "ports_missing"),
    *("provider_missing", "quota_doubtful", "recent_fallback", "storage_failing", "verbs_refused"),
)
# Their subject or their evidence may name a user, a job or a command.
IDS_THAT_NAME_USERS = frozenset(
    {
        "cgroup_limit",
        "cgroup_not_applied",
        "memlock_low",
        "path_mtu",
        "quota_doubtful",
        "recent_fallback",
        "verbs_refused",
    }
)


class Finding(NamedTuple):
    id: str
    severity: Severity
    subject: str
    evidence: str
    fix: str
    scope: Scope = "node"  # "job" for all that an ordinary user can bring about.
    since: float | None = None  # If the check knows. Else it is when the daemon first found it.

    @property
    def makes_unfit(self) -> bool:
        return self.severity == "failure" and self.scope == "node"


def without_users(findings: Iterable[Finding]) -> list[Finding]:
    """The node's own are kept, with no details, so that every caller gets the same verdict."""
    hidden = "Only root and the group of the daemon's socket are shown the details."
    return [
        each._replace(subject="host", evidence=hidden) if each.id in IDS_THAT_NAME_USERS else each
        for each in findings
        if each.scope == "node" or each.id not in IDS_THAT_NAME_USERS
    ]


def is_recent(at: float, now: float, seconds: float = RECENT_SECONDS) -> bool:
    """What is stamped well in the future was stamped by a wrong clock, and says nothing of the present."""
    return now - seconds < at < now + CLOCK_SLACK_SECONDS


def fullness(used: int, limit: int) -> Severity | None:
    return "failure" if used >= limit else "warning" if used >= NEARLY_FULL * limit else None


def require_known(names: Iterable[str]) -> None:
    """A name is an id, or `id:subject`."""
    for name in names:
        if name.partition(":")[0] not in FINDING_IDS:
            raise ValueError(f"no finding has the id {name}; the ids are {', '.join(FINDING_IDS)}")


def _names(finding: Finding) -> list[str]:
    names = [f"{finding.id}:{finding.subject}", finding.id]
    # A config that excuses one port from being down was written before there was a second id for that.
    return [*names, f"port_down:{finding.subject}"] if finding.id == "port_lost" else names


def adjusted(findings: Iterable[Finding], ignore: Collection[str], severities: Mapping[str, Severity]) -> list[Finding]:
    """Without those that are ignored, and with the worst first."""
    kept = [
        each._replace(
            severity=next((severities[name] for name in _names(each)[:2] if name in severities), each.severity)
        )
        for each in findings
        if not any(name in ignore for name in _names(each))
    ]
    return sorted(kept, key=lambda each: (not each.makes_unfit, each.severity))
