"""rdmad's own traffic on the device: through the library, and under the preload library."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import AsyncIterator, Iterator

import rdmad
from rdmad.cli import launch
from rdmad.cli.echo import MAX_REVERSED_BYTES, REVERSE_WINDOW
from rdmad.cli.selftest.checks import NO_PORT, Failed, Outcome
from rdmad.cli.selftest.loopback import Address
from rdmad.protocol.devices import Device
from rdmad.protocol.reasons import Reason

MESSAGE_SIZES = (0, 1, 64, 4096, 65_536, 1 << 20)
RUN_DEPTH = 16

Pair = tuple[rdmad.Connection, rdmad.Connection]


@contextlib.contextmanager
def daemon_at(socket: str) -> Iterator[None]:
    before = os.environ.get("RDMAD_SOCKET", "")
    os.environ["RDMAD_SOCKET"] = socket
    try:
        yield
    finally:
        os.environ["RDMAD_SOCKET"] = before


@contextlib.asynccontextmanager
async def _pair(device: str | None, pkey: int | None = None) -> AsyncIterator[Pair]:
    async with await rdmad.listen("127.0.0.1", 0, device=device, pkey=pkey, fallback=not device) as listener:
        near = await rdmad.connect("127.0.0.1", listener.port, device=device, pkey=pkey, fallback=not device)
        async with near, await listener.accept() as far:
            yield near, far


async def _send_messages(near: rdmad.Connection, far: rdmad.Connection) -> None:
    """With an echo, `far` is `near`."""
    for size_bytes in MESSAGE_SIZES:
        await near.send(message := os.urandom(size_bytes))
        if await far.recv() != message:
            raise Failed(f"a message of {size_bytes} bytes arrived changed")


async def _use_window(near: rdmad.Connection, far: rdmad.Connection) -> None:
    memory, data = bytearray(MAX_REVERSED_BYTES), os.urandom(MAX_REVERSED_BYTES)
    async with far.expose(memory, writable=True) as window:
        await near.write(window.token, data)
        if not await near.read(window.token) == memory == data:
            raise Failed("what was written to a window and read back has changed")


def _require_unbroken(connection: rdmad.Connection, transport: str) -> None:
    stats = connection.stats()
    if connection.transport != transport or stats.failovers:
        raise Failed(f"the connection did not stay on {transport.upper()}. {connection.grant.detail}")


async def rdma(device: Device, pkey: int | None) -> Outcome:
    if not Address.of(device):
        return NO_PORT
    async with _pair(device.name, pkey) as (near, far):
        await _send_messages(near, far)
        await _use_window(near, far)
        _require_unbroken(near, "rdma")
        if near.stats().streamed_bytes:
            raise Failed("a read or write was not one-sided. Is the memlock limit low?")
        return Outcome("ok", f"messages, a write and a read went through the port, at an MTU of {near.grant.mtu}")


async def tcp() -> Outcome:
    # With no daemon to ask, the real one counts no fallback that a monitor would report.
    with daemon_at(os.devnull):
        async with _pair(None) as (near, far):
            await _send_messages(near, far)
            await _use_window(near, far)
            _require_unbroken(near, "tcp")
    return Outcome("ok", "messages, a write and a read went over TCP")


async def remote(device: Device, pkey: int | None, host: str, port: int) -> Outcome:
    if not Address.of(device):
        return NO_PORT
    try:
        connection = await rdmad.connect(host, port, device=device.name, pkey=pkey, fallback=False)
    except ConnectionRefusedError:
        raise Failed(f"nothing listens on port {port} of the other host; run rdmactl serve there") from None
    except rdmad.Refused as refused:
        if refused.reason != Reason.OTHER_FABRIC:
            raise
        return Outcome("skipped", str(refused))
    async with connection:
        await _send_messages(connection, connection)
        memory = bytearray(data := os.urandom(MAX_REVERSED_BYTES))
        async with connection.expose(memory, writable=True, require_one_sided=True) as window:
            await connection.send(REVERSE_WINDOW + window.token)
            await connection.recv()
        if memory != data[::-1]:
            raise Failed("what the peer read from a window and wrote back has changed")
        _require_unbroken(connection, "rdma")
        mtu, own_mtu = connection.grant.mtu, max(each.mtu or 0 for each in device.ports)
        text = f"messages, a read and a write crossed the fabric, at an MTU of {mtu}"
        if mtu != own_mtu:
            return Outcome("differs", f"{text}, where the port has {own_mtu}; see rdmactl doctor on both hosts")
        return Outcome("ok", text)


async def under_run(device: Device) -> Outcome:
    if device.simulated or not (address := Address.of(device)):
        return Outcome("skipped", "it needs a real device with an active port")
    if why := launch.why_no_library():
        return Outcome("skipped", why)
    program = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", f"{__package__}.program", str(device.index), json.dumps(address)),
        env=os.environ | launch.preload_variables(quiet=True, inline=None, max_depth=RUN_DEPTH),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        output = (await program.communicate())[0].decode(errors="replace").strip().rpartition("\n")[2]
    finally:
        with contextlib.suppress(ProcessLookupError):
            program.kill()
    if program.returncode:
        raise Failed(f"the program ended with status {program.returncode}: {output}")
    return Outcome("ok", f"{output} sends went through queues of {RUN_DEPTH}, and the daemon knew of the QPs")
