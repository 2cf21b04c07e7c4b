"""Small programs in processes of their own."""

import contextlib
import subprocess
import sys
import textwrap

from tests.support.daemon import PATIENCE_SECONDS

_IMPORTS = "import asyncio, os, signal, sys, threading, time, rdmad\n"

# A peer that takes one connection, and then reads until it ends.
_SINK = """
async def main():
    listener = await rdmad.listen("127.0.0.1", 0, device=sys.argv[1])
    print(listener.port)
    connection = await listener.accept()
    try:
        async for message in connection:
            pass
    except rdmad.ConnectionLost:
        pass
asyncio.run(main())
"""


def _command(code, arguments):
    return [sys.executable, "-u", "-c", _IMPORTS + textwrap.dedent(code), *map(str, arguments)]


@contextlib.contextmanager
def running(code, *arguments):
    """It is killed at the end. Its standard error is with its output."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(_command(code, arguments), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def said_by(process):
    """Its next line, other than a warning of a fallback."""
    while "is not on RDMA" in (line := process.stdout.readline()):
        pass
    return line.strip()


def output_of(code, *arguments, seconds=PATIENCE_SECONDS):
    """It must end well, and write nothing but warnings of a fallback to its standard error."""
    done = subprocess.run(_command(code, arguments), capture_output=True, text=True, timeout=seconds)
    complaints = [line for line in done.stderr.splitlines() if "is not on RDMA" not in line]
    assert (done.returncode, complaints) == (0, []), done.stdout + done.stderr
    return done.stdout.splitlines()


@contextlib.contextmanager
def sink(device="sim0"):
    """Gives the process and its port."""
    with running(_SINK, device) as process:
        yield process, int(said_by(process))
