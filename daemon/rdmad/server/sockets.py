"""Claims the daemon's Unix socket."""

import fcntl
import logging
import os
import shutil
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from rdmad.host import systemd
from rdmad.runtime import locations

BACKLOG = 4096
USUAL_GROUP = "rdma"
MODE = 0o662  # See members.py.

log = logging.getLogger(__name__)


class StartError(Exception):
    """The daemon cannot start. The message says why."""


def _default_path() -> Path:
    if os.geteuid() == 0 or os.access(locations.SYSTEM_SOCKET.parent, os.W_OK):
        return locations.SYSTEM_SOCKET
    path = locations.private_socket()
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not locations.is_private(path.parent):
        raise StartError(f"{path.parent} is not a private folder of yours; remove it, or name another with --socket")
    return path


def lock(stack: ExitStack, path: Path, what: str) -> None:
    """The kernel drops the lock with the process, so a crash leaves nothing to clean up."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartError(f"another rdmad is using {what}") from None


def _bind(stack: ExitStack, path: Path, mode: int) -> socket.socket:
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    if path.is_socket():
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as trial:
            if trial.connect_ex(str(path)) == 0:
                raise StartError(f"another program is listening on {path}")
        path.unlink()
    listener.bind(str(path))
    stack.callback(path.unlink, missing_ok=True)
    path.chmod(mode)
    return listener


def _listen(stack: ExitStack, path: Path, group: str | None) -> socket.socket:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock(stack, path.with_name(path.name + ".lock"), str(path))
    listener = _bind(stack, path, MODE)
    if group:
        shutil.chown(path, group=group)
    elif path == locations.SYSTEM_SOCKET:
        with suppress(LookupError, PermissionError):
            shutil.chown(path, group=USUAL_GROUP)
    listener.listen(BACKLOG)
    return listener


def side_sockets(stack: ExitStack, main: Path) -> list[socket.socket]:
    listeners = []
    for suffix, mode in locations.SIDE_SOCKETS.items():
        path = main.with_name(main.name + suffix)
        try:
            listener = _bind(stack, path, mode & (found := main.stat()).st_mode)
            with suppress(PermissionError):
                os.chown(path, -1, found.st_gid)
            listener.listen(BACKLOG)
            listeners.append(listener)
        except OSError as error:
            log.warning("cannot listen on %s, so a flood of connects could keep its users out: %s", path, error)
    return listeners


def claim(stack: ExitStack, path: Path | None, group: str | None) -> socket.socket:
    if passed := systemd.passed_socket("varlink"):
        return stack.enter_context(passed)
    try:
        path = path or _default_path()
        return _listen(stack, path, group)
    except LookupError as error:
        raise StartError(f"socket.group: {error}") from error
    except OSError as error:
        raise StartError(f"cannot listen on {path or 'the default socket'}: {error}") from error
