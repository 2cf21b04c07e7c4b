"""The `rdmad-root` command."""

import asyncio
import os
import signal
import sys
from functools import partial
from pathlib import Path

import click

from rdmad.config.file import ConfigError, load_config
from rdmad.protocol.text import printable
from rdmad.root import memlock
from rdmad.root.cgroup_limits import CgroupLimits
from rdmad.root.hardware import HardwareWatch
from rdmad.root.reporter import Reporter
from rdmad.root.tracer import Tracer
from rdmad.runtime import logs
from rdmad.runtime.locations import CONFIG_PATH, ROOT_STATE_DIR, SYSTEM_SOCKET

_PATH = click.Path(path_type=Path)


async def _run(socket: Path, config: Path | None, limits: CgroupLimits) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    reporter = Reporter(socket, partial(memlock.raise_limit, config), limits.reload_is_due.set)
    async with asyncio.TaskGroup() as group:
        parts = reporter, Tracer(reporter.set_tracing, reporter.add), HardwareWatch(reporter.set_hardware)
        tasks = [group.create_task(each.run()) for each in parts]
        tasks.append(group.create_task(limits.run(reporter.set_cgroup_errors)))
        await stop.wait()
        for task in tasks:
            task.cancel()


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--socket", type=_PATH, metavar="PATH", default=SYSTEM_SOCKET, show_default=True, help="The daemon's.")
@click.option("--config", type=_PATH, metavar="FILE", help=f"Default: {CONFIG_PATH}, if it exists.")
@click.option(
    "--state-dir",
    type=_PATH,
    metavar="DIR",
    default=ROOT_STATE_DIR,
    show_default=True,
    help="For its record of cgroup limits.",
)
@click.version_option(package_name="rdmad")
def main(socket: Path, config: Path | None, state_dir: Path) -> None:
    """The privileged part of rdmad. It traces refused calls, sets limits, and reads what only root can."""
    try:
        limits = CgroupLimits(load_config(config), config, state_dir)
    except ConfigError as error:
        click.echo(f"rdmad-root: {printable(str(error))}", err=True)
        sys.exit(2)
    if os.geteuid() != 0:
        sys.exit("rdmad-root: it must run as root")
    logs.set_up()
    asyncio.run(_run(socket, config, limits))
