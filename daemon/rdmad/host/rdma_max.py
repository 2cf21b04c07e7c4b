"""Keeps the kernel's rdma.max as wanted. The kernel forgets a limit when a unit restarts or a device returns.

What was written is recorded in a file, so that a limit that leaves the config is lifted even if nobody ran just then.
"""

import contextlib
import logging
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rdmad.host import cgroups

FILE_NAME = "cgroup-limits.json"
CHECK_EVERY_SECONDS = 1

Limits = dict[str, dict[str, int]]  # By cgroup, and then by hca_handle or hca_object.

log = logging.getLogger(__name__)


class _Record(BaseModel):
    version: Literal[1] = 1
    limits: Limits = {}


class RdmaMax:
    def __init__(self, folder: Path | None, root: Path = cgroups.ROOT) -> None:
        """The folder must not outlive the boot, as the limits do not."""
        self.errors: dict[str, str] = {}  # By cgroup.
        self._path, self._root = folder / FILE_NAME if folder else None, root
        self._written: Limits | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._written or self.errors)

    def apply(self, wanted: Limits, devices: list[str]) -> None:
        """Blocks."""
        before = self._read_record() if self._written is None else self._written
        written, errors = dict(before), {}
        for cgroup in before | wanted if devices else ():
            try:
                self._set(cgroup, before.get(cgroup, {}), wanted.get(cgroup, {}), devices)
            except OSError as error:
                errors[cgroup] = str(error)
                if self.errors.get(cgroup) != errors[cgroup]:
                    log.warning("cannot set rdma.max of cgroup %s: %s", cgroup, error)
            else:
                written[cgroup] = wanted.get(cgroup, {})
        self._written, self.errors = {cgroup: limits for cgroup, limits in written.items() if limits}, errors
        if self._written != before:
            self._write_record(_Record(limits=self._written))

    def _set(self, cgroup: str, before: dict[str, int], wanted: dict[str, int], devices: list[str]) -> None:
        root = cgroups.rdma_root(self._root)
        present = cgroups.read_table(root, cgroup, "rdma.max") if before.keys() - wanted.keys() else {}
        table: cgroups.Table = {
            # One that somebody else has changed since is theirs.
            name: {key: None for key, value in before.items() if present.get(name, {}).get(key) == value} | wanted
            for name in devices
        }
        if any(table.values()):
            for name in cgroups.set_limits(root, cgroup, table):
                log.info("set rdma.max of cgroup %s on %s to %s", cgroup, name, table[name])

    def _read_record(self) -> Limits:
        with contextlib.suppress(OSError, ValueError):
            if self._path:
                return _Record.model_validate_json(self._path.read_bytes()).limits
        return {}

    def _write_record(self, record: _Record) -> None:
        try:
            if self._path:
                self._path.parent.mkdir(0o700, exist_ok=True)
                (draft := self._path.with_suffix(".new")).write_text(record.model_dump_json(), encoding="utf-8")
                draft.replace(self._path)
        except OSError as error:
            log.warning("cannot record the cgroup limits, so one that is removed during a restart will stay: %s", error)
