"""What jobs have used up: the objects of a device, and the budgets of the daemon."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding, fullness
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.policy.budget import OPEN_SHARE
from rdmad.protocol.text import size_text


def _rule(node: Snapshot) -> Iterator[Finding]:
    for device in node.devices:
        for kind, used, limit in (("QPs", device.qps, device.max_qp), ("memory regions", device.mrs, device.max_mr)):
            if limit and (severity := fullness(used, limit)):
                text = f"{used} of its {limit} {kind} are in use."
                yield Finding("headroom_low", severity, device.name, text, "See who holds them: rdmactl holders", "job")
    status = node.status
    for key, budget in [("sizing.queue_memory", status.queue_memory), ("pool.limit", status.pool)] if status else []:
        if budget.fullest_ratio >= OPEN_SHARE:
            whose = "" if budget.used_bytes >= OPEN_SHARE * budget.limit_bytes else ", and most of one user's share"
            use = f"{size_text(budget.used_bytes)} of {size_text(budget.limit_bytes)}"
            text = f"{use} are in use{whose}: new queues shrink."
            yield Finding(
                "budget_low", "warning", key, text, f"Raise {key}, or see who holds it: rdmactl holders", "job"
            )


CHECK = Check("headroom", ("headroom_low", "budget_low"), _rule, rank=7)
