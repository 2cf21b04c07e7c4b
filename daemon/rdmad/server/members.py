"""Who may take grants and read everything: whoever the mode of the daemon's socket lets read it.

Connecting takes only the right to write, which every user has.
"""

import asyncio
import contextlib
import stat
import time
from collections.abc import Collection
from pathlib import Path

from rdmad.host.process import groups_of
from rdmad.runtime.fair_table import FairTable

GROUPS_FRESH_SECONDS = 30
MAX_USERS_REMEMBERED = 1024
# A directory service that takes longer leaves the user an ordinary one meanwhile.
LOOKUP_SECONDS = 2


class Members:
    def __init__(self, socket_path: Path) -> None:
        self._path = socket_path
        self._file = socket_path.stat()
        self._lookups: FairTable[int, tuple[float, asyncio.Task[frozenset[int]]]] = FairTable(MAX_USERS_REMEMBERED)

    def include(self, uid: int, gids: Collection[int]) -> bool:
        with contextlib.suppress(OSError):
            self._file = self._path.stat()
        file = self._file
        bit = stat.S_IRUSR if uid == file.st_uid else stat.S_IRGRP if file.st_gid in gids else stat.S_IROTH
        return bool(file.st_mode & bit)

    async def include_user(self, uid: int) -> bool:
        """For a TCP socket, of which the kernel tells only the user."""
        now, known = time.monotonic(), self._lookups.get(uid)
        if not known or (known[1].done() and now > known[0] + GROUPS_FRESH_SECONDS):
            self._lookups.put(None, uid, known := (now, asyncio.create_task(asyncio.to_thread(groups_of, uid))))
        if not (lookup := known[1]).done():
            await asyncio.wait([lookup], timeout=max(0, known[0] + LOOKUP_SECONDS - now))
        return self.include(uid, lookup.result() if lookup.done() and not lookup.exception() else ())
