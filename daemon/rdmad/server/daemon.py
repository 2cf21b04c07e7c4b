"""Puts the service behind its fronts, and runs it until it is told to stop."""

import asyncio
import contextlib
import logging
import operator
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from aiohttp.http import HttpProcessingError

from rdmad.api.service import Service
from rdmad.config.file import ConfigError
from rdmad.host import linux, systemd
from rdmad.monitor.status import VERSION
from rdmad.protocol.text import printable, split_address
from rdmad.runtime.locations import HISTORY_DIR, SYSTEM_SOCKET
from rdmad.server import config_file, event_log, http_front, http_server, sockets, varlink_front
from rdmad.server.config_file import Settings
from rdmad.server.http_guard import Guard, is_loopback
from rdmad.server.members import Members
from rdmad.server.metrics import Metrics
from rdmad.server.state_folder import StateFolder

PINGS_PER_WATCHDOG_PERIOD = 3
KEYS_THAT_NEED_A_RESTART = ("http.listen", "http.metrics_listen", "socket.group", "simulate.device")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    config_path: Path | None
    simulate: bool
    listen: str | None
    socket_path: Path | None
    state_dir: Path | None
    history_dir: Path | None
    captured_sysfs: Path | None


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that speaks no HTTP, or hangs up, has had its answer and deserves no traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))


async def _feed_watchdog(service: Service) -> None:
    """From the event loop, and only while the service makes progress."""
    if seconds := systemd.watchdog_seconds():
        while True:
            if why := service.why_stalled():
                log.error("no word goes to the watchdog: %s", why)
            else:
                systemd.notify(WATCHDOG=1)
            await asyncio.sleep(seconds / PINGS_PER_WATCHDOG_PERIOD)


async def _reload(options: Options, at_start: Settings, service: Service, guard: Guard, metrics: Metrics) -> str:
    """All is read and checked before anything is swapped. Returns the status for systemd."""
    try:
        settings = await asyncio.to_thread(config_file.load, options.config_path)
        if bool(settings.tls) != bool(at_start.tls):
            raise ConfigError("http.tls_certificate: turning TLS on or off needs a restart")
    except ConfigError as error:
        metrics.reloads["failure"] += 1
        log.error("the config was not reloaded, and the old one stays: %s", error)
        return f"The last reload failed: {printable(str(error))}"
    for key in KEYS_THAT_NEED_A_RESTART:
        if operator.attrgetter(key)(settings.config) != operator.attrgetter(key)(at_start.config):
            log.warning("%s has changed, which takes effect only at the next restart", key)
    service.reconfigure(settings.config)
    guard.settings = settings
    metrics.reloads["success"] += 1
    log.info("the config was reloaded")
    return "Serving."


def _require_pidfd() -> None:
    try:
        os.close(linux.pidfd_open(os.getpid()))
    except OSError as error:
        raise sockets.StartError(
            f"the system call pidfd_open fails here ({error.strerror}), so the daemon could not tell when a holder "
            "exits. It needs Linux 5.3 or later, and no seccomp filter that forbids it. Without it, only "
            "monitor_only = true works"
        ) from error


async def run(options: Options, settings: Settings) -> None:
    if not settings.config.monitor_only:
        _require_pidfd()
    config, loop = settings.config, asyncio.get_running_loop()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    stop, reload_is_due = asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGINT, stop), (signal.SIGTERM, stop), (signal.SIGHUP, reload_is_due)):
        loop.add_signal_handler(number, event.set)
    async with contextlib.AsyncExitStack() as stack:
        files = stack.enter_context(contextlib.ExitStack())
        listener = sockets.claim(files, options.socket_path, config.socket.group)
        socket_path = Path(listener.getsockname())
        state = files.enter_context(contextlib.closing(StateFolder(options.state_dir or socket_path.parent)))
        stored = await asyncio.to_thread(state.open)
        # Made-up refusals must not get into the host's own history.
        is_the_hosts = socket_path == SYSTEM_SOCKET and not (options.simulate or options.state_dir)
        history_dir = options.history_dir or (HISTORY_DIR if is_the_hosts else state.path)
        service = Service(
            config,
            simulate=options.simulate,
            captured_sysfs=options.captured_sysfs,
            stored=stored,
            history_dir=history_dir,
        )
        if not service.monitor.sees_all_processes:
            log.warning("rdmad is in a PID namespace of its own, and sees no holder outside it")
        service.books.events.taps.append(event_log.log_event)
        metrics = Metrics(service)
        address = options.listen or config.http.listen
        members = Members(socket_path)
        guard = Guard(settings, is_loopback(split_address(address)[0]), options.simulate, members)
        if settings.tls:
            # Each handshake takes the certificate of the latest reload.
            settings.tls.sni_callback = lambda connection, *_: setattr(connection, "context", guard.settings.tls)
        url = await http_server.serve(stack, service, guard, http_front.full_app(service, metrics, guard), address)
        if config.http.metrics_listen:
            app = http_front.monitoring_app(service, metrics, guard)
            metrics_url = await http_server.serve(stack, service, guard, app, config.http.metrics_listen)
            log.info("metrics are also on %s/metrics", metrics_url)

        async def announce_and_reload() -> None:
            await service.ready.wait()
            kind = "simulated devices" if options.simulate else "devices"
            names = ", ".join(device.name for device in service.broker.devices.by_id.values()) or "none"
            log.info("rdmad %s is ready on %s and %s; %s: %s", VERSION, socket_path, url, kind, names)
            systemd.notify(READY=1, STATUS="Serving.")
            while True:
                await reload_is_due.wait()
                reload_is_due.clear()
                systemd.notify(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
                systemd.notify(READY=1, STATUS=await _reload(options, settings, service, guard, metrics))

        stack.callback(systemd.notify, STOPPING=1)
        listeners = [listener, *sockets.side_sockets(files, socket_path)]
        jobs = (varlink_front.serve(service, listeners, members), announce_and_reload(), _feed_watchdog(service))
        await service.run_until(stop, *jobs, state.keep(service))
