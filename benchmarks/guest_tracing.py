"""What tracing adds to making a QP and to registering memory, in a C program. The baseline has the probes disarmed."""

import contextlib
import mmap
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from benchmarks.harness import Line
from rdmad.root.tracer import Probes
from tests.support.daemon import BIN, eventually

# The guest's speed wanders from one second to the next, so the rounds are short and many.
CALLS, ROUNDS = 40, 201
SETTLE_SECONDS = 35


def _microseconds(program: subprocess.Popen, switch: Path, armed: bool, column: int) -> float:
    switch.write_text(str(int(armed)))
    # The switch rewrites the kernel's code, which the emulator must then translate again. So the first is thrown away.
    program.stdin.write(b"\n\n")
    program.stdout.readline()
    return float(program.stdout.readline().split()[column])


def _seconds_to_start() -> float:
    """All that rdmad-root does between being ready and saying that tracing is on."""
    started = time.perf_counter()
    with contextlib.closing(Probes()):
        return time.perf_counter() - started


def _resident_mb() -> float:
    """Of both services, as they are started, once the canary and the first checks have run."""
    folder = Path(tempfile.mkdtemp())
    socket = ["--socket", folder / "rdmad.sock"]
    with contextlib.ExitStack() as stack:
        pids = []
        for command in (["rdmad", *socket], ["rdmad-root", *socket, "--state-dir", folder]):
            started = stack.enter_context(subprocess.Popen([BIN / command[0], *command[1:]], stderr=subprocess.DEVNULL))
            stack.callback(started.terminate)
            pids.append(started.pid)
        status = [BIN / "rdmactl", *socket, "status", "--json"]
        eventually(lambda: b'"tracing": "on"' in subprocess.run(status, capture_output=True).stdout, 300)
        time.sleep(SETTLE_SECONDS)
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
        return pages * mmap.PAGESIZE / 1e6


def lines() -> Iterator[Line]:
    yield Line("Guest: both services, resident", "MB", cache(_resident_mb), None, 110, 80, rounds=1)
    yield Line("Guest: loading the tracer", "s", _seconds_to_start, None, 5, 2)
    folder = Path(tempfile.mkdtemp())
    subprocess.run(["mount", "-t", "debugfs", "none", tempfile.mkdtemp(dir=folder)], check=True)
    (switch,), log = folder.glob("*/kprobes/enabled"), folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen([BIN / "rdmad-root", "--socket", folder / "absent"], stderr=output) as root,
        subprocess.Popen(["build/guest/verbs_user", "time", str(CALLS)], bufsize=0, stdin=-1, stdout=-1) as program,
    ):
        try:
            eventually(lambda: "tracing is on" in log.read_text())
            for column, what in enumerate(("making a QP", "registering 64 KiB", "registering 1 MiB")):
                traced, untraced = (partial(_microseconds, program, switch, armed, column) for armed in (True, False))
                yield Line(f"Guest: {what}, with tracing", "µs", traced, untraced, 1.15, 1.05, rounds=ROUNDS)
        finally:
            switch.write_text("1")
            root.terminate()
