"""Keeps the record of the ports in the history, with a copy that `health` can read while the daemon is away."""

import asyncio
import contextlib
from pathlib import Path

from rdmad.diagnosis.port_history import PortHistory
from rdmad.host.sysfs import boot_id
from rdmad.monitor.history import History, Kept

COPY_NAME = "ports.json"


def read_copy(folder: Path | None, root: Path | None, *stored: PortHistory) -> PortHistory:
    """Blocks. The copy is written first, so it is never older than what is `stored`.

    Only what was learnt of the same devices counts, so a captured tree does not seem to have lost the host's.
    """
    empty, records = PortHistory(boot_id=boot_id(), source=str(root)), list(stored)
    with contextlib.suppress(OSError, ValueError):
        if folder:
            records.insert(0, PortHistory.model_validate_json((folder / COPY_NAME).read_bytes()))
    found = next((each for each in records if each.source == empty.source), empty)
    return (
        found.model_copy(update={"version": 2}) if found.boot_id == empty.boot_id else found.in_new_boot(empty.boot_id)
    )


def _write_copy(folder: Path, text: str) -> None:
    (draft := folder / f"{COPY_NAME}.new").write_text(text, encoding="utf-8")
    draft.chmod(0o644)  # For `health`, whoever runs it.
    draft.replace(folder / COPY_NAME)


class PortRecord:
    def __init__(self, history: History, state_dir: Path | None, root: Path | None) -> None:
        self._history, self._state_dir, self._root = history, state_dir, root
        self._text = ""

    async def load(self) -> PortHistory:
        stored = [kept.item.model_copy(deep=True) for kept in self._history.loaded(PortHistory)]
        return await asyncio.to_thread(read_copy, self._state_dir, self._root, *reversed(stored))

    async def store(self, past: PortHistory, without: set[str]) -> None:
        text = past.model_dump_json(exclude={"devices": without})
        if not (self._state_dir and self._root) or text == self._text:
            return
        with contextlib.suppress(OSError):  # The books are in the same folder, and their failure is reported.
            await asyncio.to_thread(_write_copy, self._state_dir, text)
            self._text = text
        for earlier in self._history.loaded(PortHistory):
            self._history.delete(earlier)
        self._history.save(Kept(self._history.next_serial(), PortHistory.model_validate_json(text)))
