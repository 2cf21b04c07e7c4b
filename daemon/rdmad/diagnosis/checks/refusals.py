"""The verbs calls that jobs were refused."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding
from rdmad.protocol.identity import short_id
from rdmad.protocol.incidents import Incident
from rdmad.protocol.text import age_text

MAX_REFUSALS_SHOWN = 20


def who_was_refused(refused: Incident) -> str:
    user = f"user {refused.user or refused.uid}"
    who = f"{refused.command} (pid {refused.pid}, {user})" if refused.pid else f"further processes of {user}"
    return who + f" in job {short_id(refused.job or '')}" * bool(refused.job) + " (simulated)" * refused.simulated


def refusals(calls: Iterable[Incident], now: float) -> Iterator[Finding]:
    """One for each job, program, call and cause. They are warnings, since one job's trouble must not drain a node."""
    groups: dict[tuple[object, ...], list[Incident]] = defaultdict(list)
    unhandled = [each for each in calls if each.kind == "refused" and not each.handled]
    unhandled.sort(key=lambda each: each.time, reverse=True)
    # Those that were only counted came with many that have names. If all of these went on, they did too.
    in_trouble = {each.uid for each in unhandled if each.pid}
    for each in unhandled:
        if each.uid in in_trouble:
            groups[each.job, each.uid, each.command, each.call, each.cause].append(each)
    # Each job's latest comes before any job's second, and among those each user's first before anybody's second.
    turns = Counter[object]()
    ranked = []
    for group in groups.values():
        user, job = group[0].uid, (group[0].uid, group[0].job)
        turns.update([user, job])
        ranked.append(((turns[job], turns[user]), group))
    for _, group in sorted(ranked, key=lambda each: each[0]):
        latest, count = group[0], sum(each.count for each in group)
        text = f"{who_was_refused(latest)}, {age_text(now - latest.time)} ago: {latest.detail}"
        text += f" That happened {count} times." * (count > 1)
        subject = latest.job or (f"pid:{latest.pid}" if latest.pid else f"uid:{latest.uid}")
        yield Finding("verbs_refused", "warning", subject, text, latest.fix, "job")


def with_few_refusals(findings: list[Finding]) -> list[Finding]:
    surplus = set([each for each in findings if each.id == "verbs_refused"][MAX_REFUSALS_SHOWN:])
    return [each for each in findings if each not in surplus]


CHECK = Check("refusals", ("verbs_refused",), lambda node: refusals(node.incidents, node.now), rank=8)
