"""Where the daemon's config, socket and history are."""

import os
import stat
from pathlib import Path

CONFIG_PATH = Path("/etc/rdmad/rdmad.toml")
SYSTEM_SOCKET = Path("/run/rdmad/rdmad.sock")
ROOT_STATE_DIR = Path("/run/rdmad-root")
HISTORY_DIR = Path("/var/lib/rdmad")
# Anybody can fill the kernel's queue of the daemon's socket. Beside it are sockets for fewer users, with these modes.
SIDE_SOCKETS = {".root": 0o600, ".group": 0o660}


def private_socket() -> Path:
    """Where an ordinary user's own daemon listens."""
    runtime_dir = os.environ.get("XDG_RUNTIME_DIR")
    folder = Path(runtime_dir, "rdmad") if runtime_dir else Path(f"/tmp/rdmad-{os.geteuid()}")
    return folder / SYSTEM_SOCKET.name


def is_private(folder: Path) -> bool:
    """Anyone can make a folder of our name under /tmp, so trust only one that is ours alone."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def daemon_sockets() -> tuple[str, ...]:
    """The sockets that a client tries, in order."""
    if chosen := os.environ.get("RDMAD_SOCKET"):
        return (chosen,)
    # The host's daemon comes first, so that a forgotten simulator never captures real jobs.
    private = private_socket()
    return (str(SYSTEM_SOCKET), str(private)) if is_private(private.parent) else (str(SYSTEM_SOCKET),)
