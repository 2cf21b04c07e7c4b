"""Whether the kernel has contiguous memory left for large rings."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot

RING_BYTES = 64 << 10  # As RDS allocates for each connection.
FEW_HIGH_ORDER_BLOCKS = 256


def _rule(node: Snapshot) -> Iterator[Finding]:
    by_order = node.host.free_blocks_by_order
    high_order = max(RING_BYTES // node.host.page_bytes, 1).bit_length() - 1
    high = sum(count << order for order, count in enumerate(by_order[high_order:]))
    if by_order and high < FEW_HIGH_ORDER_BLOCKS:
        text = f"Only {high} contiguous runs of 64 KiB are free, so large rings may stall in compaction or fail."
        fix = "Run `echo 1 > /proc/sys/vm/compact_memory`, and raise vm.min_free_kbytes. Pooled connections are spared."
        yield Finding("memory_fragmented", "warning", "host", text, fix)


CHECK = Check("fragmentation", ("memory_fragmented",), _rule)
