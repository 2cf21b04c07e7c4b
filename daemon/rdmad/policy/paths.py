"""What holders have found out about the way to a peer, so that the next connection need not pay to learn it again."""

from collections.abc import Iterator
from typing import NamedTuple

from rdmad.policy.gids import IpAddress
from rdmad.protocol.devices import plain
from rdmad.protocol.reach import PathReport
from rdmad.runtime.fair_table import FairTable

# Nothing announces that a switch has been mended.
REMEMBER_SECONDS = 3600
MAX_PEERS = 4096
MAX_PAIRS_PER_PEER = 64

PortId = tuple[str, int]  # device id, number


class _Pair(NamedTuple):
    ours: PortId
    theirs: IpAddress | None


class _Outcome(NamedTuple):
    works: bool
    mtu: int | None
    until: float


class Known(NamedTuple):
    """Of one port, for one peer."""

    failures: int = 0  # How many of the peer's ports it could not reach, or 0 if it has reached one.
    mtu: int | None = None


def _sum_up(outcomes: list[_Outcome]) -> Known:
    failures = 0 if any(each.works for each in outcomes) else len(outcomes)
    return Known(failures, min((each.mtu for each in outcomes if each.mtu), default=None))


class Paths:
    """Each user has a memory of their own, so nobody can steer another's connections."""

    def __init__(self) -> None:
        self._by_peer: FairTable[tuple[int | None, IpAddress], dict[_Pair, _Outcome]] = FairTable(MAX_PEERS)

    def note(self, uid: int | None, report: PathReport, now: float) -> None:
        key = uid, plain(report.peer)
        pairs = self._by_peer.get(key) or {}
        pair = _Pair((report.device_id, report.port), report.peer_port)
        before = pairs.pop(pair, None)
        # A pair that was given a lower MTU has not shown that it takes the full one.
        keeps_mtu = report.works and not report.mtu and before and before.mtu
        pairs[pair] = before if before and keeps_mtu else _Outcome(report.works, report.mtu, now + REMEMBER_SECONDS)
        if len(pairs) > MAX_PAIRS_PER_PEER:
            del pairs[next(iter(pairs))]
        self._by_peer.put(uid, key, pairs)

    def known(self, uid: int | None, peer: IpAddress, peer_port: IpAddress | None, now: float) -> dict[PortId, Known]:
        """Of the pairs with `peer_port`, or with none of all pairs."""
        outcomes: dict[PortId, list[_Outcome]] = {}
        pairs = self._by_peer.get((uid, plain(peer))) if len(self._by_peer) else None
        for pair, outcome in pairs.items() if pairs else ():
            if now < outcome.until and peer_port in (None, pair.theirs):
                outcomes.setdefault(pair.ours, []).append(outcome)
        return {port: _sum_up(found) for port, found in outcomes.items()}

    def narrow(self, now: float) -> Iterator[tuple[int | None, IpAddress, PortId, int]]:
        """Each path that has a lowered MTU, with the user and the peer."""
        for (uid, peer), pairs in zip(self._by_peer, self._by_peer.values(), strict=True):
            for pair, outcome in pairs.items():
                if outcome.mtu and now < outcome.until:
                    yield uid, peer, pair.ours, outcome.mtu

    def forget_port(self, port: PortId) -> None:
        """It may have been plugged in elsewhere."""
        for pairs in self._by_peer.values():
            for pair in [pair for pair in pairs if pair.ours == port]:
                del pairs[pair]
