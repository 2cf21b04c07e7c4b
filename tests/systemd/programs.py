"""Unmodified programs, started as jobs are."""

import contextlib
import subprocess
from pathlib import Path

from tests.support.daemon import PATIENCE_SECONDS, eventually
from tests.systemd.service import NOBODY

ADDRESS = "192.0.2.1"
CGROUPS = Path("/sys/fs/cgroup")
UCX = "env UCX_IB_GID_INDEX=1 ucx_perftest -t am_bw -x rc_verbs -d rxe0:1 -D bcopy -n 20 -w 2"


def as_unit(name, command, *properties):
    """The command line that runs it in a service of its own, as an ordinary user."""
    flags = [f"--property={each}" for each in (f"User={NOBODY}", *properties)]
    return ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", f"--unit={name}", *flags, *command.split()]


def attempt(command):
    """Its status, and all that it has said."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=PATIENCE_SECONDS
    )
    return done.returncode, done.stdout


def listens(port):
    return f":{port} " in subprocess.check_output(["ss", "-ltn"], text=True)


@contextlib.contextmanager
def serving(command, is_ready):
    with subprocess.Popen(command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(is_ready)
            yield server
        finally:
            server.kill()
