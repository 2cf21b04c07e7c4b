"""Lifelines: named pipes that tell when a client has ended, even if the daemon was away at the time.

The client holds the writing end, and never writes. The kernel closes it at the client's exec or exit, and the reading
end then gives end-of-file. Unlike a socket, the pipe is still there for the daemon's next run to open.
"""

import os
from pathlib import Path


def make(path: Path) -> int:
    """The reading end of a new one."""
    path.parent.mkdir(0o700, exist_ok=True)
    path.unlink(missing_ok=True)
    os.mkfifo(path, 0o600)
    return reopen(path)


def reopen(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)


def writing_end(reading_end: int) -> int:
    """Not by its name, which may have been deleted."""
    return os.open(f"/proc/self/fd/{reading_end}", os.O_WRONLY | os.O_NONBLOCK)


def is_cut(reading_end: int) -> bool:
    """Writing to it counts as cutting it, so that no client can keep the daemon reading."""
    try:
        os.read(reading_end, 1)
    except BlockingIOError:
        return False
    return True
