"""Runs bpftrace, and starts it again if it ends or the modules that it probes change."""

import asyncio
import contextlib
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from rdmad.host import btf, linux, process
from rdmad.protocol.text import printable
from rdmad.protocol.traces import Trace
from rdmad.root import program
from rdmad.root.records import Records

FIRST_RETRY_SECONDS = 5
LONGEST_RETRY_SECONDS = 600
# For what is missing, as bpftrace may come later.
LOOK_AGAIN_SECONDS = 30
LOOK_AT_MODULES_SECONDS = 5
START_SECONDS = 600
MAX_LINE_BYTES = 1 << 20
MAX_COMPLAINT_CHARACTERS = 400
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"

_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = (1 << bit for bit in (21, 38, 39))
_MODULES = Path("/sys/module")


class CannotTrace(Exception):
    """The message says why, and what to do."""


def _loaded_modules() -> dict[str, int]:
    """With the inode of each one's folder, which is another after a reload. Blocks."""
    inodes = {}
    for name in program.PROBED_MODULES:
        with contextlib.suppress(FileNotFoundError):
            inodes[name] = (_MODULES / name).stat().st_ino
    return inodes


def _prepare() -> tuple[str, str]:
    """Gives bpftrace's path and its program. Blocks."""
    if not (bpftrace := shutil.which("bpftrace", path=os.environ.get("PATH", PATH))):
        raise CannotTrace("bpftrace is not installed")
    held = process.own_capabilities()
    if not (held & _CAP_SYS_ADMIN or (held & _CAP_BPF and held & _CAP_PERFMON)):
        raise CannotTrace("rdmad-root lacks the capabilities for tracing: CAP_SYS_ADMIN, or CAP_BPF and CAP_PERFMON")
    if not (_MODULES / "ib_uverbs").exists():
        raise CannotTrace("the module ib_uverbs is not loaded")
    if not btf.KERNEL_BTF.exists():
        raise CannotTrace("the kernel was built without BTF (CONFIG_DEBUG_INFO_BTF)")
    with Path("/proc/kallsyms").open() as lines:
        symbols = {line.split()[2] for line in lines if "ib_" in line or "create_cq" in line or "rdmacg" in line}
    if program.CHARGE_SYMBOL not in symbols:
        raise CannotTrace("the kernel was built without the rdma cgroup (CONFIG_CGROUP_RDMA)")
    v1_controllers = set(re.split(r"[:,\n]", re.sub(r":/.*", "", Path("/proc/self/cgroup").read_text())))
    try:
        return bpftrace, program.text_for(symbols, btf.Btf(btf.KERNEL_BTF.read_bytes()).number, v1_controllers)
    except KeyError as error:
        raise CannotTrace(f"this kernel's types are not as expected: it has no {error}") from None


class Tracer:
    def __init__(self, on_state: Callable[[bool, str], None], on_traces: Callable[[list[Trace], int], None]) -> None:
        """`on_traces` also gets the number of lines that were lost."""
        self._on_state, self._on_traces = on_state, on_traces

    async def run(self) -> None:
        """A probe dies with its module and does not come back with it, and bpftrace notices neither."""
        while True:
            probed = await asyncio.to_thread(_loaded_modules)
            async with asyncio.TaskGroup() as group:
                tracing = group.create_task(self._keep_tracing())
                while await asyncio.to_thread(_loaded_modules) == probed:
                    await asyncio.sleep(LOOK_AT_MODULES_SECONDS)
                tracing.cancel()
                self._on_state(False, "bpftrace is starting again, since an RDMA module was loaded or unloaded")

    async def _keep_tracing(self) -> None:
        pause_seconds = FIRST_RETRY_SECONDS
        while True:
            try:
                bpftrace, text = await asyncio.to_thread(_prepare)
            except (CannotTrace, OSError) as error:
                self._on_state(False, str(error))
                await asyncio.sleep(LOOK_AGAIN_SECONDS)
                continue
            started = time.monotonic()
            self._on_state(False, await self._trace(bpftrace, text))
            if time.monotonic() > started + LONGEST_RETRY_SECONDS:
                pause_seconds = FIRST_RETRY_SECONDS
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, LONGEST_RETRY_SECONDS)

    async def _trace(self, bpftrace: str, text: str) -> str:
        """Gives why it ended."""
        length = str(program.MAX_NAME_BYTES)
        try:
            child = await asyncio.create_subprocess_exec(
                *(bpftrace, "--no-warnings", "-f", "json", "-B", "none", "-e", text),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env={"PATH": PATH, "BPFTRACE_STRLEN": length, "BPFTRACE_MAX_STRLEN": length},
                limit=MAX_LINE_BYTES,
                preexec_fn=linux.die_with_parent,
            )
        except OSError as error:
            return f"bpftrace could not be started: {error}"
        complaints: deque[str] = deque(maxlen=20)
        try:
            await asyncio.gather(self._read(child.stdout), _keep_lines(child.stderr, complaints))
        except TimeoutError:
            return f"bpftrace did not start within {START_SECONDS} s"
        finally:
            if child.returncode is None:
                child.kill()
            await child.wait()
        words = next((line for line in complaints if "ERROR" in line), "".join(complaints))
        return f"bpftrace ended with status {child.returncode}: {printable(words.strip())[-MAX_COMPLAINT_CHARACTERS:]}"

    async def _read(self, output: asyncio.StreamReader | None) -> None:
        records = Records()
        async with asyncio.timeout(START_SECONDS) as starting:
            while output and (line := await output.readline()):
                traces = records.read(line, time.time())
                if traces or records.lost:
                    self._on_traces(traces, records.lost)
                    records.lost = 0
                if records.is_ready and starting.when():
                    starting.reschedule(None)
                    self._on_state(True, "bpftrace is watching the calls that make objects")


async def _keep_lines(source: asyncio.StreamReader | None, lines: deque[str]) -> None:
    while source and (line := await source.readline()):
        lines.append(line.decode(errors="replace"))
