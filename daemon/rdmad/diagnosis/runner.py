"""Runs the checks over a snapshot, so that one's failure costs only itself."""

import importlib
import pkgutil
from collections.abc import Iterable
from typing import NamedTuple

from rdmad.diagnosis import checks
from rdmad.diagnosis.check import CannotCheck, Check
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.findings import LeftOut

MAX_FINDINGS_OF_ONE_CHECK = 1024

CHECKS: list[Check] = sorted(
    (importlib.import_module(f"{checks.__name__}.{each.name}").CHECK for each in pkgutil.iter_modules(checks.__path__)),
    key=lambda check: check.rank,
)
FINDING_IDS = sorted({each for check in CHECKS for each in check.ids})


class Outcome(NamedTuple):
    findings: list[Finding]
    left_out: list[LeftOut]


def require_known(names: Iterable[str]) -> None:
    """A name is an id, or `id:subject`."""
    for name in names:
        if name.partition(":")[0] not in FINDING_IDS:
            raise ValueError(f"no finding has the id {name}; the ids are {', '.join(FINDING_IDS)}")


def _scoped(finding: Finding, others: set[str]) -> Finding:
    """A pod may do as it likes with a virtual function, or with an interface that it was given."""
    return finding._replace(scope="job") if {finding.subject, finding.subject.partition("/")[0]} & others else finding


def run(node: Snapshot, to_make: Iterable[Check] = CHECKS) -> Outcome:
    functions = {device.name for device in node.devices if device.virtual_function or device.not_a_rail}
    functions |= {subject for subject, _, port in node.ports() if port.lent}
    outcome = Outcome([], [LeftOut(check=name.replace("_", " "), why=why) for name, why in node.unread.items()])
    for check in to_make:
        try:
            findings = sorted((_scoped(each, functions) for each in check.rule(node)), key=lambda each: each.severity)
            outcome.findings.extend(list(dict.fromkeys(findings))[:MAX_FINDINGS_OF_ONE_CHECK])
        except CannotCheck as why:
            outcome.left_out.append(LeftOut(check=check.name, why=str(why)))
        except Exception as error:
            outcome.left_out.append(LeftOut(check=check.name, why=f"it failed: {error!r}"))
    # Two checks may find one port down, and only the graver counts.
    down = {each.subject for each in outcome.findings if (each.id, each.severity) == ("port_down", "failure")}
    kept = [each for each in outcome.findings if each[:2] != ("port_down", "warning") or each.subject not in down]
    return outcome._replace(findings=kept)
