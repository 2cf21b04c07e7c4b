"""Operations on what the checks find."""

from rdmad.api.caller import Caller
from rdmad.api.operations.table import Http, operation
from rdmad.api.service import Service
from rdmad.monitor.checks.node import Pace
from rdmad.policy.findings import without_users
from rdmad.policy.rights import Standing
from rdmad.protocol.base import Empty
from rdmad.protocol.errors import Forbidden
from rdmad.protocol.findings import Clearing, FindingPage, FindingQuery


@operation("ListFindings", Http("GET", "/v1/findings"), needs=Standing.STRANGER)
async def list_findings(service: Service, caller: Caller, query: FindingQuery) -> FindingPage:
    """Lists what is wrong with the node and with its jobs. The worst comes first."""
    if query.scope != "node" and not query.cursor:
        await service.health.refresh(Pace.FROM_TIME_TO_TIME, Pace.WHEN_ASKED)
        await caller.turn()
    findings, left_out = service.health.findings(unadjusted=query.unadjusted)
    shown = findings if caller.rights.sees_all else without_users(findings)
    wanted = [each for each in shown if query.scope in (None, each.scope)]
    end = int(query.cursor or 0) + query.limit
    return FindingPage.model_validate(
        {
            "items": [each._asdict() for each in wanted[end - query.limit : end]],
            "total": len(wanted),
            "next": str(end) if end < len(wanted) else None,
            "verdict": "unfit" if any(each.makes_unfit for each in findings) else "fit",
            "left_out": left_out,
        }
    )


@operation("ClearFindings", Http("POST", "/v1/findings/clear"))
async def clear_findings(service: Service, caller: Caller, clearing: Clearing) -> Empty:
    """Forgets lost ports, flaps and past errors. What is still wrong is found again. It is for administrators."""
    if not caller.is_administrator:
        raise Forbidden("only root and the daemon's own user may clear findings")
    await service.health.clear(clearing.subject)
    return Empty()
