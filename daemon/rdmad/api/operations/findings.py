"""Operations on what the checks find."""

from pydantic import Field

from rdmad.api.caller import Caller
from rdmad.api.operations.table import Http, operation
from rdmad.api.service import Service
from rdmad.config.settings import MAX_EXPECTED_PORTS, Count, Doctor, ExpectedPorts
from rdmad.diagnosis.findings import Finding, adjusted
from rdmad.diagnosis.runner import Outcome
from rdmad.policy.rights import Standing
from rdmad.protocol.base import Empty, Flag, Input
from rdmad.protocol.errors import Forbidden
from rdmad.protocol.findings import Clearing, FindingPage, FindingQuery


class Expectations(Input):
    """A caller's own [doctor] settings, in place of the daemon's."""

    expect_ports: Count | None = None
    expect_rate_gbps: float | None = Field(None, gt=0)
    port: list[ExpectedPorts] = Field([], max_length=MAX_EXPECTED_PORTS)
    with_jobs: Flag = True


def _page(outcome: Outcome, shown: list[Finding], start: int, limit: int) -> FindingPage:
    return FindingPage.model_validate(
        {
            "items": [each._asdict() for each in shown[start : start + limit]],
            "total": len(shown),
            "next": str(start + limit) if start + limit < len(shown) else None,
            "verdict": "unfit" if any(each.makes_unfit for each in outcome.findings) else "fit",
            "left_out": outcome.left_out,
        }
    )


@operation("ListFindings", Http("GET", "/v1/findings"), needs=Standing.STRANGER)
async def list_findings(service: Service, caller: Caller, query: FindingQuery) -> FindingPage:
    """Lists what is wrong with the node and with its jobs. The worst comes first."""
    if query.scope == "node":
        outcome = service.health.findings(caller.rights)
    else:
        outcome = await service.health.examine(caller.rights, with_jobs=True)
        await caller.turn()
    findings = adjusted(outcome.findings, Doctor() if query.unadjusted else service.books.config.doctor)
    shown = [each for each in findings if query.scope in (None, each.scope)]
    return _page(outcome._replace(findings=findings), shown, int(query.cursor or 0), query.limit)


@operation("Examine", needs=Standing.USER)
async def examine(service: Service, caller: Caller, wanted: Expectations) -> FindingPage:
    """For `rdmactl doctor`: all findings, with the ports judged by the caller's config, and none ignored."""
    await caller.turns.take(caller.lane, has_begun=False)
    expected = Doctor(**{name: value for name, value in wanted if name != "with_jobs"})
    outcome = await service.health.examine(caller.rights, expected, with_jobs=wanted.with_jobs)
    await caller.turn()
    return _page(outcome, outcome.findings, 0, len(outcome.findings))


@operation("ClearFindings", Http("POST", "/v1/findings/clear"))
async def clear_findings(service: Service, caller: Caller, clearing: Clearing) -> Empty:
    """Forgets lost ports, flaps and past errors. What is still wrong is found again. It is for administrators."""
    if not caller.is_administrator:
        raise Forbidden("only root and the daemon's own user may clear findings")
    await service.health.clear(clearing.subject)
    return Empty()
