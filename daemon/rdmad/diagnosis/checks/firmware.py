"""Boards of one kind that run different firmware."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rdmad.diagnosis.check import Check, some_of
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot


def _rule(node: Snapshot) -> Iterator[Finding]:
    by_board: dict[str, dict[str, str]] = defaultdict(dict)
    for device, adapter in node.adapters():
        if adapter.board and device.firmware:
            by_board[adapter.board][device.name] = device.firmware
    for board, versions in by_board.items():
        ((usual, _),) = Counter(sorted(versions.values(), reverse=True)).most_common(1)
        for name, version in versions.items():
            if version != usual:
                others = some_of(other for other in versions if versions[other] == usual)
                text = f"It runs firmware {version}, and the same board ({board}) runs {usual} as {others}."
                fix = "Flash the same version on all of them, and then reset the adapters or reboot."
                yield Finding("firmware_mixed", "warning", name, text, fix)


CHECK = Check("firmware", ("firmware_mixed",), _rule)
