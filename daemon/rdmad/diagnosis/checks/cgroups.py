"""rdma cgroups that are nearly full, and who has filled them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rdmad.diagnosis import advice
from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding, fullness
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.identity import is_within, short_id
from rdmad.protocol.usage import CgroupLimit, Holder

MAX_FILLERS_NAMED = 3


def fillers(full: CgroupLimit, holders: Iterable[Holder]) -> str:
    """A sentence on who holds most under this limit, if anybody is seen to."""
    held = Counter[str]()
    for holder in holders:
        for on in holder.devices:
            paths = [holder.cgroup or "", *(each.cgroup for each in on.cgroup_limits)]
            if on.device == full.device and any(is_within(path, full.cgroup) for path in paths):
                count = on.contexts if full.resource == "hca_handle" else on.pds + on.qps + on.cqs + on.mrs
                held[
                    f"{holder.command} in {short_id(holder.job)}" if holder.job else f"{holder.command} ({holder.name})"
                ] += count
    named = ", ".join(f"{who} has {count}" for who, count in held.most_common(MAX_FILLERS_NAMED) if count)
    return f" Of those, {named}." if named else ""


def _rule(node: Snapshot) -> Iterator[Finding]:
    for use in node.host.cgroup_limits:
        if severity := fullness(use.used, use.limit):
            text = (
                f"It has {use.used} of {use.limit} {use.resource} on {use.device}. Past that, verbs fail with EAGAIN."
            )
            text += fillers(use, node.holders)
            fix = advice.cgroup_fix(use.cgroup, use.resource)
            yield Finding("cgroup_limit", severity if use.limit else "warning", use.cgroup, text, fix, "job")


CHECK = Check("cgroups", ("cgroup_limit",), _rule, rank=9)
