"""Whether two ports can talk: what can be told beforehand, and the probes that tell the rest."""

from typing import NamedTuple

from rdmad.client.core.wire import SEGMENT, Endpoint
from rdmad.protocol.fabrics import SMALLEST_MTU, share_partition
from rdmad.protocol.reasons import Reason, Refusal

# The largest that fits an ordinary Ethernet frame of 1500 bytes.
SAFE_MTU = 1024


def why_apart(ours: Endpoint, theirs: Endpoint) -> Refusal | None:
    if ours.fabric != theirs.fabric:
        return Refusal(Reason.OTHER_FABRIC, f"one end's port is on {ours.fabric}, and the other's on {theirs.fabric}")
    if ours.pkey and theirs.pkey and not share_partition(ours.pkey, theirs.pkey):
        keys = f"{ours.pkey:#06x} and {theirs.pkey:#06x}"
        return Refusal(Reason.OTHER_FABRIC, f"the ends have the partition keys {keys}, which cannot talk to each other")
    return None


def probe_sizes(mtu: int, segment_bytes: int) -> list[int]:
    """They rise to a full packet, so the first that is lost tells the path's MTU in a single try."""
    largest = min(mtu, segment_bytes)
    if largest < SMALLEST_MTU:
        return [SEGMENT.size]
    return [
        SEGMENT.size,
        *(1 << shift for shift in range(min(SAFE_MTU, largest).bit_length() - 1, largest.bit_length())),
    ]


class Progress(NamedTuple):
    sizes: list[int]
    sent: int
    acknowledged: int
    arrived: int  # Of the peer's.

    def mtu_that_fits(self) -> int | None:
        """None unless a probe of ours got through and a larger one did not."""
        if not 0 < self.acknowledged < min(self.sent, len(self.sizes)):
            return None
        # Ours may have been lost only because the peer's QP had failed, and then its probes tell more.
        passed = max(self.acknowledged, self.arrived if self.arrived < len(self.sizes) else 0)
        mtu = self.sizes[passed] // 2
        return mtu if mtu >= SMALLEST_MTU else None

    def is_partial(self) -> bool:
        """One end or the other may have learnt something about the MTU."""
        return bool(self.mtu_that_fits()) or 0 < self.arrived < len(self.sizes)
