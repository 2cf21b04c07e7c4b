"""What `rdmactl health` makes of a node's findings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rdmad.diagnosis.findings import Finding

FIT, UNFIT, UNKNOWN = 0, 1, 2
DAEMON_SECONDS = 0.8


class Verdict(NamedTuple):
    status: int
    line: str
    findings: Sequence[Finding] = ()


def findings_in(page: dict[str, Any]) -> list[Finding]:
    return [Finding(*(each[name] for name in Finding._fields)) for each in page["items"]]


def verdict_of(findings: list[Finding]) -> Verdict:
    """Its start says most, since Slurm and Kubernetes cut it short. So a port's name comes before a count of ports."""
    of_node = [each for each in findings if each.scope == "node"]
    if failures := sorted((each for each in of_node if each.makes_unfit), key=lambda each: each.id == "ports_missing"):
        others = {each.subject for each in failures if each.id != "ports_missing"} - {failures[0].subject}
        more = f" (and {len(others)} more)" * bool(others)
        return Verdict(UNFIT, f"{failures[0].id} {failures[0].subject}{more}: {failures[0].evidence}", of_node)
    warnings = sorted({each.id for each in of_node}, key=lambda each: (each != "daemon_unresponsive", each))
    return Verdict(FIT, f"ok, with warnings: {', '.join(warnings)}" if warnings else "ok", of_node)
