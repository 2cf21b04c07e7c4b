"""What one end of a connection learns from its failed tries: a lower MTU for itself, and reports for the daemon."""

from rdmad.client.core.actions import ReportPath
from rdmad.client.core.proof import SAFE_MTU, Progress
from rdmad.client.core.wire import Down, Endpoint

# If the proof had no full packet, as with small blocks, this many failures of a proven path lower the MTU.
FAILURES_BEFORE_SAFE_MTU = 2
# A probe may only seem lost, because the peer gave up before it was acknowledged. And hardly any path is narrower than
# SAFE_MTU. So in those two cases it takes this many in a row.
LOSSES_BEFORE_BELIEVING = 2


class Lessons:
    def __init__(self) -> None:
        self.pair_has_failed = False  # As far as the daemon knows, so a success is news to it.
        self.unreported_mtu: int | None = None  # Until it has been seen to work.
        self._lowered_mtu: tuple[str, int] | None = None  # With our port's GID.
        self._doubtful_losses = 0
        self._failures_at_unproven_mtu = 0

    def applied_to(self, ours: Endpoint) -> Endpoint:
        if self._lowered_mtu and self._lowered_mtu[0] == ours.gid:
            return ours.model_copy(update={"mtu": min(ours.mtu, self._lowered_mtu[1])})
        return ours

    def on_proven(self, peer_port: str | None, mtu: int) -> ReportPath | None:
        lowered = mtu if mtu == self.unreported_mtu else None
        report = ReportPath(peer_port, True, lowered) if lowered or self.pair_has_failed else None
        self.pair_has_failed, self.unreported_mtu, self._doubtful_losses = False, None, 0
        return report

    def on_failure_after_proof(self, gid: str, mtu: int, progress: Progress) -> None:
        self._failures_at_unproven_mtu += mtu > max(SAFE_MTU, *progress.sizes)
        if self._failures_at_unproven_mtu >= FAILURES_BEFORE_SAFE_MTU:
            self._lowered_mtu, self._failures_at_unproven_mtu = (gid, SAFE_MTU), 0

    def on_failed_proof(self, gid: str, progress: Progress, peers_word: Down | None) -> int | None:
        """Gives the path's MTU, if the proof has shown it."""
        mtu = progress.mtu_that_fits()
        if peers_word and peers_word.mtu:
            mtu = peers_word.mtu
        elif mtu and (peers_word or mtu < SAFE_MTU):
            self._doubtful_losses += 1
            mtu = mtu if self._doubtful_losses >= LOSSES_BEFORE_BELIEVING else None
        if mtu:
            self._lowered_mtu, self.unreported_mtu = (gid, mtu), mtu
        return mtu
