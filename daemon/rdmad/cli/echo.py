"""`serve` and `ping`: a connection through the library, from end to end."""

import asyncio
import json
import logging
import os
import signal
import statistics
import time
from typing import Any

import click

import rdmad
from rdmad.cli.common import Address, request_options, run_async
from rdmad.cli.json_output import json_option, print_json
from rdmad.client.aio.options import DEFAULT_MAX_MESSAGE_BYTES
from rdmad.protocol.text import join_address, printable

# From `selftest`, followed by a token. Before it is echoed, the window's bytes are read and written back in reverse.
REVERSE_WINDOW = b"\0rdmactl selftest: reverse this window\0"
MAX_REVERSED_BYTES = 1 << 20


def _describe(connection: rdmad.Connection) -> str:
    detail = connection.grant.detail
    return printable(
        f"{join_address(*connection.peer)}: {'Over RDMA, ' if connection.transport == 'rdma' else ''}{detail}"
    )


@click.command()
@click.argument("address", type=Address(), metavar="HOST:PORT")
@request_options
@json_option
@run_async
async def serve(address: tuple[str, int], as_json: bool, **request: Any) -> None:
    """Echo every message back, until interrupted."""

    def say(text: str, **facts: object) -> None:
        click.echo(json.dumps(facts) if as_json else text)

    async def echo(connection: rdmad.Connection) -> None:
        peer = join_address(*connection.peer)
        say(_describe(connection), peer=peer, connection=connection.grant.model_dump())
        try:
            async with connection:
                async for message in connection:
                    if message.startswith(REVERSE_WINDOW):
                        token = message.removeprefix(REVERSE_WINDOW)
                        await connection.write(token, (await connection.read(token, 0, MAX_REVERSED_BYTES))[::-1])
                    await connection.send(message)
        except rdmad.Error as error:
            say(printable(f"{peer}: {error}"), peer=peer, error=str(error))

    logging.getLogger("rdmad").setLevel(logging.ERROR)
    async with await rdmad.listen(*address, **request) as listener, asyncio.TaskGroup() as group:
        stop = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        say(f"Listening on {join_address(address[0], listener.port)}.", host=address[0], port=listener.port)

        async def accept() -> None:
            async for connection in listener:
                tasks.add(task := group.create_task(echo(connection)))
                task.add_done_callback(tasks.discard)

        tasks = {group.create_task(accept())}
        await stop.wait()
        for task in tasks:
            task.cancel()


async def _round_trip_seconds(connection: rdmad.Connection, size_bytes: int, timeout_seconds: float) -> float:
    message = os.urandom(size_bytes)
    started = time.perf_counter()
    try:
        async with asyncio.timeout(timeout_seconds):
            await connection.send(message)
            reply = await connection.recv()
    except TimeoutError:
        raise click.ClickException(f"no reply within {timeout_seconds:g} s") from None
    except EOFError as error:
        raise click.ClickException(str(error)) from error
    elapsed = time.perf_counter() - started
    if reply != message:
        raise click.ClickException("a reply differs from the message that was sent")
    return elapsed


@click.command()
@click.argument("address", type=Address(), metavar="HOST:PORT")
@click.option("--count", type=click.IntRange(1, 10_000_000), default=5, show_default=True, metavar="N")
@click.option(
    "--size", type=click.IntRange(0, DEFAULT_MAX_MESSAGE_BYTES), default=64, show_default=True, metavar="BYTES"
)
@click.option(
    "--interval", type=click.FloatRange(0, 3600), default=0, metavar="SECONDS", help="Pause between messages."
)
@click.option("--timeout", type=float, default=60, metavar="SECONDS", help="For the handshake, and for each reply.")
@request_options
@json_option
@run_async
async def ping(
    address: tuple[str, int], count: int, size: int, interval: float, timeout: float, as_json: bool, **request: Any
) -> None:
    """Send random messages to `rdmactl serve`, and check each reply."""
    logging.getLogger("rdmad").setLevel(logging.ERROR)
    try:
        connection = await rdmad.connect(*address, timeout=timeout, **request)
    except ConnectionRefusedError:
        raise click.ClickException(f"nothing listens on {join_address(*address)}; run rdmactl serve there") from None
    async with connection:
        if not as_json:
            click.echo(_describe(connection))
        times_us = []
        for sent in range(count):
            if sent and interval:
                await asyncio.sleep(interval)
            times_us.append(await _round_trip_seconds(connection, size, timeout) * 1e6)
        grant = connection.grant
    trip = {"min": min(times_us), "median": statistics.median(times_us), "max": max(times_us)}
    if as_json:
        fields = {"transport", "device", "simulated", "send_wr", "recv_wr", "inline", "reason", "detail", "attempts"}
        print_json(grant.model_dump(include=fields) | {"received": len(times_us), "size": size, "round_trip_us": trip})
    else:
        times = ", ".join(f"{name} {value:.0f} µs" for name, value in trip.items())
        label = f"{'simulated ' if grant.simulated else ''}{grant.transport.upper()}"
        click.echo(f"{len(times_us)} of {count} replies of {size} bytes matched, over {label}. Round trip: {times}.")
