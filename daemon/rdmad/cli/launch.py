"""Becomes a command, with the preload library in front of libibverbs. Every rank runs this, so it imports little."""

import contextlib
import errno
import os
import re
import resource
import signal
import sys
from pathlib import Path

import rdmad
from rdmad.protocol.text import printable
from rdmad.runtime.locations import SYSTEM_SOCKET, daemon_sockets

LIBRARY = Path(rdmad.__file__).with_name("librdmad-run.so")
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "mksh", "tcsh", "csh")
# As for `env`, so that a script can tell them from the command's own.
OWN_FAILURE, CANNOT_RUN, NOT_FOUND = 125, 126, 127


def _failure(text: str, status: int) -> SystemExit:
    print(f"Error: {printable(text)}", file=sys.stderr)
    return SystemExit(status)


def why_no_library() -> str | None:
    if not LIBRARY.exists():
        note = LIBRARY.with_suffix(".missing")
        why = f"when it was built, {note.read_text()}" if note.exists() else f"{LIBRARY} is missing"
        advice = "Install a C compiler and the rdma-core headers (gcc and libibverbs-dev on Debian), then rdmad again"
        return f"this rdmad has no preload library: {why}. {advice}, with --no-cache-dir for pip."
    if re.search(r"[\s:]", str(LIBRARY)):
        return f"LD_PRELOAD cannot name {LIBRARY}: install rdmad on a path with no space or colon."
    return None


def preload_variables(
    quiet: bool = False, inline: int | None = None, max_depth: int | None = None, ride_out: int | None = None
) -> dict[str, str]:
    # Ours comes last, since a sanitizer's must come first. A second copy of it would count everything twice.
    others = [
        each
        for each in re.split(r"[\s:]", os.environ.get("LD_PRELOAD", ""))
        if Path(each).name not in ("", LIBRARY.name)
    ]
    paths = [Path(each).absolute() for each in daemon_sockets()]
    socket = next((each for each in paths if os.path.exists(each)), paths[0])  # noqa: PTH110
    variables = {
        "LD_PRELOAD": ":".join([*others, str(LIBRARY)]),
        "RDMAD_SOCKET": socket if socket != SYSTEM_SOCKET or "RDMAD_SOCKET" in os.environ else None,
        "RDMAD_RUN_QUIET": int(quiet),
        "RDMAD_RUN_INLINE": inline,
        "RDMAD_RUN_MAX_DEPTH": max_depth,
        "RDMAD_RUN_RIDE_OUT": ride_out,
    }
    return {name: str(value) for name, value in variables.items() if value}


def _environment_as_given() -> dict[str, str]:
    """Python may have added LC_CTYPE to its own."""
    entries = (os.fsdecode(each).partition("=") for each in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in entries if name}


def _ignored_by_caller() -> int:
    """As a mask. Python has wiped out what it was given, but a shell passes on just what it ignores itself."""
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()):
        return 1 << signal.SIGPIPE - 1
    with contextlib.suppress(OSError):
        parent = Path(f"/proc/{os.getppid()}")
        if (parent / "exe").readlink().name in SHELLS:
            return int((parent / "status").read_bytes().partition(b"\nSigIgn:")[2].split()[0], 16)
    return 0


def _restore_signals() -> None:
    """Python ignores these two, and the command would inherit that."""
    ignored = _ignored_by_caller()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        if not ignored >> number - 1 & 1:
            signal.signal(number, signal.SIG_DFL)


def _become(command: tuple[str, ...], environment: dict[str, str]) -> None:
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        # A script with no #! line, which a shell would run too.
        os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', *command], environment)


def require_library() -> None:
    if why := why_no_library():
        raise _failure(why, OWN_FAILURE)


def launch(command: tuple[str, ...], variables: dict[str, str]) -> None:
    require_library()
    _, hard_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard_bytes, hard_bytes))
    _restore_signals()
    try:
        _become(command, _environment_as_given() | variables)
    except (FileNotFoundError, ValueError):
        raise _failure(f"there is no command {command[0]}", NOT_FOUND) from None
    except OSError as error:
        raise _failure(f"cannot run {command[0]}: {error.strerror}", CANNOT_RUN) from None
