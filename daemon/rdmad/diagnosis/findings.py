"""What the checks find. Ids are stable, since configs name findings by them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from rdmad.protocol.severity import Scope, Severity

if TYPE_CHECKING:  # `rdmactl health` does without pydantic.
    from rdmad.config.settings import Doctor

RECENT_SECONDS = 900
CLOCK_SLACK_SECONDS = 60
COMFORTABLE_MEMLOCK_BYTES = 256 << 20
NEARLY_FULL = 0.9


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


def is_recent(at: float, now: float, seconds: float = RECENT_SECONDS) -> bool:
    """What is stamped well in the future was stamped by a wrong clock, and says nothing of the present."""
    return now - seconds < at < now + CLOCK_SLACK_SECONDS


def fullness(used: int, limit: int) -> Severity | None:
    return "failure" if used >= limit else "warning" if used >= NEARLY_FULL * limit else None


def _names(finding: Finding) -> list[str]:
    names = [f"{finding.id}:{finding.subject}", finding.id]
    # A config that excuses one port from being down was written before there was a second id for that.
    return [*names, f"port_down:{finding.subject}"] if finding.id == "port_lost" else names


def adjusted(findings: Iterable[Finding], config: "Doctor") -> list[Finding]:
    """Without those that are ignored, and with the worst first."""
    ignore, severities = config.ignore, config.severity
    kept = [
        each._replace(
            severity=next((severities[name] for name in _names(each)[:2] if name in severities), each.severity)
        )
        for each in findings
        if not any(name in ignore for name in _names(each))
    ]
    return sorted(kept, key=lambda each: (not each.makes_unfit, each.severity))
