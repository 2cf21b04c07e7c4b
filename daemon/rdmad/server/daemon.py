"""Puts the service behind its fronts, and runs it until it is told to stop."""

import asyncio
import contextlib
import logging
import signal
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from rdmad.broker.service import Service
from rdmad.broker.views import VERSION
from rdmad.protocol.text import join_address, split_address
from rdmad.server import http_front, logs, sockets, varlink_front
from rdmad.server.config_file import Settings
from rdmad.server.http_guard import Guard, is_loopback
from rdmad.server.metrics import Metrics
from rdmad.server.sockets import StartError

SHUTDOWN_SECONDS = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    config_path: Path | None
    simulate: bool
    listen: str | None
    socket_path: Path | None
    state_dir: Path | None
    captured_sysfs: Path | None


async def _serve_http(stack: contextlib.AsyncExitStack, app: web.Application, address: str) -> str:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS, auto_decompress=False)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, *split_address(address)).start()
    except OSError as error:
        raise StartError(f"cannot listen on {address}: {error.strerror}") from error
    return f"http://{join_address(*runner.addresses[0][:2])}"


async def run(options: Options, settings: Settings) -> None:
    config = settings.config
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        files = stack.enter_context(contextlib.ExitStack())
        socket_path = options.socket_path
        try:
            socket_path = socket_path or sockets.default_socket_path()
            listener = sockets.listen(files, socket_path)
        except OSError as error:
            raise StartError(f"cannot listen on {socket_path or 'the default socket'}: {error}") from error
        service = Service(config, simulate=options.simulate, captured_sysfs=options.captured_sysfs)
        service.books.events.taps.append(logs.log_event)
        metrics = Metrics(service)
        address = options.listen or config.http.listen
        guard = Guard(settings.token, is_loopback(split_address(address)[0]), options.simulate)
        url = await _serve_http(stack, http_front.full_app(service, metrics, guard), address)
        if config.http.metrics_listen:
            metrics_url = await _serve_http(
                stack, http_front.monitoring_app(service, metrics), config.http.metrics_listen
            )
            log.info("metrics are also on %s/metrics", metrics_url)

        async def announce() -> None:
            await service.ready.wait()
            kind = "simulated devices" if options.simulate else "devices"
            names = ", ".join(device.name for device in service.broker.devices.by_id.values()) or "none"
            log.info("rdmad %s is ready on %s and %s; %s: %s", VERSION, socket_path, url, kind, names)

        await service.run_until(stop, varlink_front.serve(service, listener), announce())
