"""`rdmad` and `rdmactl` in processes of their own, forked from one that has imported them.

Importing takes most of a second, and ten in the guest. The tests of the manual and of the packages start them as a user
does.
"""

import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

MODULES = {"rdmad": "rdmad.server.main", "rdmactl": "rdmad.cli.main", "rdmad-root": "rdmad.root.main"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preloaded"])


class User(NamedTuple):
    uid: int
    groups: tuple[int, ...] = ()

    def become(self):
        os.setgroups(self.groups)
        os.setgid(self.uid)
        os.setuid(self.uid)


def _become(program, arguments, environment, outputs, user):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(opened := os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        os.close(opened)
    os.environ.clear()
    os.environ.update(environment)
    Path("/proc/self/comm").write_text(program)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    importlib.import_module("tests.support.preloaded")  # The fork server would hide its failure.
    if user:
        user.become()
    importlib.import_module(MODULES[program]).main(arguments, program)


class Forked:
    """It has what the tests use of `subprocess.Popen`."""

    def __init__(self, program, *arguments, stdout, stderr=None, user=None):
        outputs = str(stdout), str(stderr or stdout)
        given = program, [*map(str, arguments)], dict(os.environ), outputs, user
        self._process = _context.Process(target=_become, args=given)
        self._process.start()
        self.pid, self.returncode = self._process.pid, None

    def poll(self, seconds=0):
        if self.returncode is None:
            self._process.join(seconds)
            if (status := self._process.exitcode) is not None:
                self.returncode = status
                self._process.close()
        return self.returncode

    def wait(self, timeout=None):
        assert self.poll(timeout) is not None, f"it did not end within {timeout} s"
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.kill()
        self.wait()


def run(program, *arguments, timeout=360, user=None):
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        with Forked(program, *arguments, stdout=stdout.name, stderr=stderr.name, user=user) as process:
            process.wait(timeout)
        return subprocess.CompletedProcess([program, *arguments], process.returncode, stdout.read(), stderr.read())
