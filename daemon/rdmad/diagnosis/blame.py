"""Joins the stories of a job's nodes, and names the node at fault where the evidence singles one out.

One fault soon becomes trouble on every node: peers time out, abort and are killed by the launcher, and then their own
peers time out against them. So only what came first counts. Where the order is in doubt, nobody is named.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rdmad.diagnosis import advice
from rdmad.diagnosis.check import some_of
from rdmad.diagnosis.story import (
    CRASHES,
    MAY_BE_TRIES,
    PORT_LAG_SECONDS,
    exit_text,
    first_of,
    is_hard,
    is_outlived,
    is_violent,
)
from rdmad.protocol.incidents import Incident
from rdmad.protocol.jobs import Exit
from rdmad.protocol.reasons import Reason
from rdmad.protocol.stories import Blame, NodeVerdict, Story, Verdict

# What is left of the clocks' differences, once each has been set against ours.
CLOCK_SECONDS = 1
TIMEOUT_UNIT_SECONDS = 4.096e-6

_OUTSIDE = ""  # Owns the addresses that are no node's.


class Told(NamedTuple):
    story: Story
    ahead_seconds: float  # How far its clock is ahead of ours.


Answer = Told | NodeVerdict  # The second where there is no story.


class _Finding(NamedTuple):
    culprit: str | None
    detail: str
    fix: str


class _Complaint(NamedTuple):
    """A node's connection has failed, to one of these others."""

    node: str
    targets: frozenset[str]
    incident: Incident


class _Node:
    """A story, by our clock."""

    def __init__(self, name: str, told: Told) -> None:
        self.name, self.story, self._ahead_seconds = name, told.story, told.ahead_seconds
        self.incidents = [each for each in told.story.incidents if not each.handled]
        self.first, self.ended = told.story.first_incident, told.story.first_exit

    def time_of(self, event: Incident | Exit | float) -> float:
        at = event.first_time if isinstance(event, Incident) else event.time if isinstance(event, Exit) else event
        return at - self._ahead_seconds

    @property
    def times(self) -> list[float]:
        return [self.time_of(each) for each in (*self.incidents, self.ended) if each]

    def forget(self, incident: Incident) -> None:
        self.incidents = [each for each in self.incidents if each != incident]
        if self.first == incident:
            self.first = first_of(self.incidents, self.ended)

    def went_on_after(self, incident: Incident, first_hard_at: float | None) -> bool:
        """A process that dies of a failed call is the first to end, and has no failed transfer besides."""
        if incident.kind == "transfer_failed" or is_hard(incident) or first_hard_at is None:
            return False
        if incident.call in MAY_BE_TRIES and self.ended and self.ended.signal in ("SIGTERM", "SIGKILL"):
            return True
        outlasted_it = bool(self.ended and self.time_of(self.ended) > first_hard_at + CLOCK_SECONDS)
        has_graver_trouble = any(map(is_hard, self.incidents))
        sent_afterwards = any(
            each.kind == "transfer_failed" and each.first_time > incident.time for each in self.incidents
        )
        return not incident.call or outlasted_it or has_graver_trouble or sent_afterwards

    def retry_seconds(self, incident: Incident) -> float:
        """How long its peer must have been silent before this."""
        peers = self.story.peers if (incident.kind, incident.cause) == ("transfer_failed", "peer_unreachable") else []
        spans = ((each.retry_cnt or 0) * TIMEOUT_UNIT_SECONDS * (1 << (each.timeout or 0)) for each in peers)
        return min(spans, default=0)


class _Job:
    def __init__(self, answers: Mapping[str, Answer]) -> None:
        self.nodes = {name: _Node(name, each) for name, each in answers.items() if isinstance(each, Told)}
        without = {name: each.verdict for name, each in answers.items() if isinstance(each, NodeVerdict)}
        self.silent = [name for name, verdict in without.items() if verdict == "no_answer"]
        self.blind = [name for name, verdict in without.items() if verdict != "nothing_seen"]
        self.blind += [name for name, node in self.nodes.items() if not all(job.traced for job in node.story.jobs)]
        self._owners: dict[str | None, set[str]] = defaultdict(set)
        for name, node in self.nodes.items():
            for address in node.story.addresses:
                self._owners[address].add(name)
        troubled = [node for node in self.nodes.values() if node.times]
        last_start = max((node.time_of(node.story.started) for node in troubled), default=0)
        # A node that has been started again since its trouble, as the others have, tells of an earlier time.
        self.troubled = [
            node for node in troubled if not (node.story.started_again and max(node.times) + CLOCK_SECONDS < last_start)
        ]
        self.outlived = self._forget_the_harmless()
        self.troubled = sorted((node for node in self.troubled if node.times), key=lambda node: min(node.times))
        self.began_at = min(self.troubled[0].times) if self.troubled else 0

    def _forget_the_harmless(self) -> list[str]:
        """Gives the nodes that had an incident which the job outlived. Where all is well, only a link's drop counts."""
        hard = [node.time_of(each) for node in self.troubled for each in node.incidents if is_hard(each)]
        hard += [node.time_of(node.ended) for node in self.troubled if node.ended]
        first_hard_at, outlived = min(hard, default=None), []
        for node in self.troubled:
            for incident in list(node.incidents):
                if first_hard_at is None:
                    is_harmless = incident.cause != Reason.PORT_DOWN
                else:
                    is_harmless = is_outlived(incident, first_hard_at - node.time_of(incident.time))
                if is_harmless or node.went_on_after(incident, first_hard_at):
                    node.forget(incident)
                    outlived.append(node.name)
        return outlived

    def owners_of(self, address: str | None) -> set[str]:
        """LIDs repeat from one subnet to the next. A node that is silent cannot say which addresses are its own."""
        return self._owners.get(address) or {self.silent[0] if len(self.silent) == 1 else _OUTSIDE}

    def complaints(self) -> Iterator[tuple[_Node, _Complaint]]:
        for node in self.troubled:
            for incident in (each for each in node.incidents if each.side != "here"):
                on_port = (each.peer for each in node.story.peers if each.device == incident.device)
                addresses = {incident.peer} if incident.peer else set(on_port)
                if addresses and None not in addresses:
                    targets = frozenset(name for address in addresses for name in self.owners_of(address))
                    yield node, _Complaint(node.name, targets, incident)

    def had_ended(self, name: str, by: float) -> bool:
        node = self.nodes.get(name)
        return bool(node and node.ended and node.time_of(node.ended) < by)


def _own_fault(job: _Job) -> _Finding | None:
    """A port that drops, or a call that is refused, is no effect of what befalls another node."""
    by = job.began_at + PORT_LAG_SECONDS + CLOCK_SECONDS
    faults = [
        (node.name, node.first)
        for node in job.troubled
        if node.first and node.first.side == "here" and node.time_of(node.first) <= by
    ]
    if not faults:
        return None
    name, first = faults[0]
    if len(faults) == 1:
        return _Finding(name, f"On {name}: {first.detail}", first.fix)
    names = some_of([each for each, _ in faults])
    return _Finding(
        None, f"{len(faults)} nodes had a fault of their own at once: {names}. On {name}: {first.detail}", first.fix
    )


def _differing_mtus(job: _Job) -> _Finding | None:
    mtus: dict[tuple[str | None, str | None], tuple[str, set[int]]] = {}
    for name, node in job.nodes.items():
        for each in node.story.peers:
            if each.mtu and each.address and each.peer and len(job.owners_of(each.address)) == 1:
                mtus.setdefault((each.address, each.peer), (name, set()))[1].add(each.mtu)
    first = {
        node.name
        for node in job.troubled
        if min(node.times) <= job.began_at + CLOCK_SECONDS
        and (node.first or not (node.ended and is_violent(node.ended)))
    }
    pairs = [
        (name, max(ours), back[0], max(back[1]))
        for (address, peer), (name, ours) in mtus.items()
        if (back := mtus.get((peer, address))) and min(ours) > max(back[1])
    ]
    if not (hit := next((each for each in pairs if first & {each[0], each[2]}), None)):
        return None
    common = set.intersection(*({each[0], each[2]} for each in pairs))
    detail = "{} used an MTU of {} on QPs for which {} used {}.".format(*hit)
    return _Finding(common.pop() if len(common) == 1 else None, detail, advice.mtu_fix(hit[3]))


def _first_death(job: _Job) -> _Finding | None:
    """A process that exits or aborts may only have tired of waiting for one that hangs."""
    early = [each for each in job.troubled if min(each.times) <= job.began_at + CLOCK_SECONDS]
    crashed = [each for each in early if not each.first and each.ended and each.ended.signal in CRASHES]
    node = crashed[0] if len(crashed) == 1 else early[0]
    if node.first or not node.ended:
        return None
    # A launcher asks the rest to stop, so those deaths are effects however soon they come.
    rivals = [each for each in early if each.incidents or not (each.ended and each.ended.signal == "SIGTERM")]
    if len(crashed) != 1 and any(each is not node for each in rivals):
        return None
    is_missed = any(node.name in complaint.targets for _, complaint in job.complaints())
    gave_up = [
        each for each in job.troubled if not each.incidents and each.ended and each.ended.signal in (None, "SIGABRT")
    ]
    # After an incident that left the job hanging, somebody may have killed it all.
    all_killed = job.outlived and any(
        each.ended and is_violent(each.ended) for each in job.troubled if each is not node
    )
    is_own = node.ended.signal in CRASHES or (is_violent(node.ended) and (is_missed or not all_killed))
    is_sure = (is_own or (is_missed and gave_up == [node])) and not job.blind
    detail = f"On {node.name}, {exit_text(node.ended)} before anything was seen to fail elsewhere."
    return _Finding(node.name if is_sure else None, detail, node.story.fix)


def _common_target(job: _Job) -> _Finding | None:
    complaints = [
        complaint
        for node, complaint in job.complaints()
        if (silent_at := node.time_of(complaint.incident) - node.retry_seconds(complaint.incident))
        and not any(job.had_ended(name, silent_at + CLOCK_SECONDS) for name in complaint.targets - {node.name})
    ]
    if not complaints:
        return None
    first = complaints[0]
    suspects = frozenset.intersection(
        *(each.targets | ({each.node} if each.incident.side == "either" else set()) for each in complaints)
    )
    sources = {each.node for each in complaints}
    if silent := suspects.intersection(job.silent):
        suspects -= sources if len(silent) == 1 and all(each.targets == silent for each in complaints) else set()
    seen = f"On {first.node}: {first.incident.detail}"
    if len(suspects) != 1 or _OUTSIDE in suspects:
        between = f"It lies with {' or '.join(sorted(suspects))}. " * (len(suspects) == 2 and _OUTSIDE not in suspects)
        return _Finding(None, between + seen, first.incident.fix)
    (name,) = suspects
    others = sorted(sources - suspects) or sorted(
        {target for each in complaints for target in each.targets} - {_OUTSIDE}
    )
    detail = f"Every connection that failed first had {name} at one end, with {some_of(others)} at the other. {seen}"
    fix = f"Check {name}: whether it is up, its process hangs, or its cable or its switch's port loses packets."
    return _Finding(name, detail, fix if first.incident.cause == "peer_unreachable" else first.incident.fix)


def _find(job: _Job) -> _Finding:
    if not job.troubled:
        return _Finding(
            None, "Nothing was seen to end the job, on any node that answered.", "Read the job's own output."
        )
    for rule in (_own_fault, _differing_mtus, _first_death, _common_target):
        if found := rule(job):
            return found
    node = job.troubled[0]
    return _Finding(None, f"The first trouble was on {node.name}: {node.story.detail}", node.story.fix)


def blame(answers: Mapping[str, Answer]) -> Blame:
    found = _find(job := _Job(answers))
    nodes = [
        NodeVerdict(node=name, verdict=each.story.verdict, detail=each.story.detail) if isinstance(each, Told) else each
        for name, each in answers.items()
    ]
    notes = [
        f" {some_of(names)} {words}."
        for names, words in (
            (job.silent, "did not answer"),
            (sorted(set(job.blind) - set(job.silent)), "could not see all that happened there"),
            (sorted(set(job.outlived)), "had an incident that the job seems to have outlived"),
        )
        if names
    ]
    verdicts = {each.verdict for each in nodes}
    is_suspect = bool(found.culprit or verdicts & {"suspect", "no_answer"})
    verdict: Verdict = "failed" if "failed" in verdicts else "suspect" if is_suspect else "nothing_seen"
    return Blame(
        verdict=verdict, culprit=found.culprit, detail=found.detail + "".join(notes), fix=found.fix, nodes=nodes
    )
