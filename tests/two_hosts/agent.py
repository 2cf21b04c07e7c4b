"""Runs in each guest, and carries out the orders that the tests leave in a shared folder."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import aiohttp

import rdmad
from tests.support.pairs import until

POLL_SECONDS = 0.1
MESSAGE_SIZES = (8, 3000, 20_000)
WINDOW_BYTES = 32 << 10
PAUSE_SECONDS = 0.05

# Importing takes ten seconds under emulation, so every command is forked from a process that has done it.
commands = multiprocessing.get_context("forkserver")
commands.set_forkserver_preload(
    ["rdmad.server.main", "rdmad.server.daemon", "rdmad.cli.main", "rdmad.cli.doctor.command", "rdmad.cli.doctor.job"]
)


def _run_command(name, arguments, output):
    with open(output, "w") as file:  # noqa: PTH123
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.modules["rdmad.server.main" if name == "rdmad" else "rdmad.cli.main"].main(arguments, name)


def numbered(number, size):
    return (number.to_bytes(8) * size)[:size]


class Traffic:
    """One end. It sends numbered messages and checks the peer's, and writes to the peer's window and reads it back."""

    def __init__(self, connection, is_busy):
        self.connection = connection
        self.sent = self.received = self.rounds = 0
        self.error = self.peer_token = None
        self.is_busy = is_busy
        self._task = asyncio.create_task(self._run())

    async def _run(self):
        connection = self.connection
        try:
            async with connection.expose(bytearray(WINDOW_BYTES), writable=True) as window:
                await connection.send(window.token)
                token = self.peer_token = await connection.recv()
                self._senders = asyncio.gather(self._send(), self._use_window(token))
                await asyncio.gather(self._senders, self._receive())
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"

    async def _send(self):
        while self.is_busy:
            await self.connection.send(numbered(self.sent, MESSAGE_SIZES[self.sent % 3]))
            self.sent += 1
            await asyncio.sleep(PAUSE_SECONDS)

    async def _receive(self):
        async for message in self.connection:
            assert message == numbered(self.received, MESSAGE_SIZES[self.received % 3]), f"at {self.received}"
            self.received += 1

    async def _use_window(self, token):
        while self.is_busy:
            await self.connection.write(token, data := numbered(self.rounds, WINDOW_BYTES))
            assert await self.connection.read(token) == data, f"in round {self.rounds}"
            self.rounds += 1
            await asyncio.sleep(PAUSE_SECONDS)

    async def pause(self):
        self.is_busy = False
        await self._senders

    def state(self):
        connection, stats = self.connection, self.connection.stats()
        return {
            **connection.grant.model_dump(include={"transport", "reason", "mtu"}),
            **{name: getattr(self, name) for name in ("sent", "received", "rounds", "error")},
            "failovers": stats.failovers,
            "one_sided_bytes": stats.one_sided_bytes,
            "epoch": connection._driver.core.negotiation.epoch,
        }


class Agent:
    def __init__(self):
        self._ends = {}
        self._processes = {}
        self._programs = {}

    async def sh(self, command):
        done = await asyncio.to_thread(subprocess.run, command, shell=True, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def start(self, label, name, *arguments):
        Path("/tmp", label).write_text("")
        self._processes[label] = commands.Process(target=_run_command, args=(name, arguments, f"/tmp/{label}"))
        await asyncio.to_thread(self._processes[label].start)

    async def spawn(self, label, command):
        with Path("/tmp", label).open("w") as output:
            self._programs[label] = await asyncio.create_subprocess_shell(command, stdout=output, stderr=output)

    async def finish(self, label, is_killed=False):
        program = self._programs.pop(label)
        if is_killed and program.returncode is None:
            program.kill()
        return await program.wait(), await self.output(label)

    async def output(self, label):
        return Path("/tmp", label).read_text()

    async def reload(self, label):
        os.kill(self._processes[label].pid, signal.SIGHUP)

    async def kill(self, label):
        self._processes[label].kill()
        await asyncio.to_thread(self._processes.pop(label).join)

    async def rdmactl(self, *arguments):
        await self.start("rdmactl", "rdmactl", *arguments)
        await asyncio.to_thread(self._processes["rdmactl"].join)
        return self._processes.pop("rdmactl").exitcode, await self.output("rdmactl")

    async def fetch(self, path):
        async with aiohttp.request("GET", f"http://127.0.0.1:9474{path}") as response:
            return response.status, response.content_type, await response.text()

    async def listen(self, options):
        self._listener = await rdmad.listen("0.0.0.0", 0, **options)
        return self._listener.port

    async def accept(self, name, is_busy):
        async with self._listener:
            self._ends[name] = Traffic(await self._listener.accept(), is_busy)

    async def connect(self, name, is_busy, host, port, options):
        self._ends[name] = Traffic(await rdmad.connect(host, port, **options), is_busy)

    async def count_wrong_reads(self, names, count):
        """On several connections at once, since each mostly waits."""
        return await asyncio.gather(*(self._count_wrong_reads(name, count) for name in names))

    async def _count_wrong_reads(self, name, count):
        """Reads until `count` have been one-sided. Soft-RoCE's fault needs a small write just ahead of the read."""
        end, wrong, one_sided = self._ends[name], 0, 0
        connection, data = end.connection, bytearray(os.urandom(WINDOW_BYTES))
        await until(lambda: end.peer_token)
        await connection.write(end.peer_token, data)
        while one_sided < count:
            await until(lambda: connection.transport == "rdma")
            data[:8] = os.urandom(8)
            await connection.write(end.peer_token, data[:8])
            before = connection.stats().one_sided_bytes
            wrong += await connection.read(end.peer_token) != data
            one_sided += connection.stats().one_sided_bytes > before
        return {"wrong": wrong, "one_sided": one_sided, "failovers": connection.stats().failovers}

    async def state(self, name):
        return self._ends[name].state()

    async def pause(self, name):
        await self._ends[name].pause()

    async def close(self, name):
        with contextlib.suppress(rdmad.ConnectionLost):
            await self._ends.pop(name).connection.close()


async def serve(folder):
    agent = Agent()
    for number in itertools.count():
        order = folder / f"{number}.order"
        while not order.exists():
            await asyncio.sleep(POLL_SECONDS)
        method, *arguments = json.loads(order.read_text())
        try:
            answer = {"result": await getattr(agent, method)(*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        (folder / "answer").write_text(json.dumps(answer))
        (folder / "answer").rename(order.with_suffix(".answer"))


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1])))
