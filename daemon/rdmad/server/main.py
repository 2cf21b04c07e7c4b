"""The `rdmad` command."""

import asyncio
import faulthandler
import os
import resource
import sys
from pathlib import Path

import click

from rdmad.config.file import ConfigError
from rdmad.protocol.text import printable, split_address
from rdmad.runtime.locations import CONFIG_PATH, HISTORY_DIR
from rdmad.server import config_file
from rdmad.server.sockets import StartError

EXAMPLES = """\b
Examples:
  rdmad                                  serve this host's RDMA devices
  rdmad --simulate                       try it with no hardware and no root
  rdmad --config new.toml --check-config check a file before installing it
"""

_PATH = click.Path(path_type=Path)


def _address(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    try:
        if text is not None:
            split_address(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    return text


@click.command(epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--config", type=_PATH, metavar="FILE", help=f"Default: {CONFIG_PATH}, if it exists.")
@click.option("--simulate", is_flag=True, help="Serve simulated devices in place of the host's.")
@click.option("--listen", metavar="HOST:PORT", callback=_address, help="For HTTP. Default: 127.0.0.1:9474.")
@click.option("--socket", type=_PATH, metavar="PATH", help="Default: /run/rdmad/rdmad.sock, or one of the user's own.")
@click.option("--state-dir", type=_PATH, metavar="DIR", help="Where the books are stored. Default: beside the socket.")
@click.option(
    "--history-dir",
    type=_PATH,
    metavar="DIR",
    help=f"For jobs and refusals. Default: {HISTORY_DIR} for the host's daemon, and else beside the books.",
)
@click.option(
    "--sysfs",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Monitor the devices of a captured tree that stands for /sys.",
)
@click.option("--check-config", is_flag=True, help="Check the config, and exit.")
@click.version_option(package_name="rdmad")
def main(
    config: Path | None,
    simulate: bool,
    listen: str | None,
    socket: Path | None,
    state_dir: Path | None,
    history_dir: Path | None,
    sysfs: Path | None,
    check_config: bool,
) -> None:
    """The resource manager for RDMA on this host."""
    try:
        settings = config_file.load(config, strictly=check_config)
    except ConfigError as error:
        click.echo(f"rdmad: {printable(str(error))}", err=True)
        sys.exit(2)
    if check_config:
        click.echo("The config is valid.")
        return
    # These take most of the start-up time, which a reload's check and shell completion should not pay.
    from rdmad.runtime import logs
    from rdmad.server import daemon

    logs.set_up()
    faulthandler.enable()  # The watchdog ends a frozen daemon with SIGABRT, and the stacks then say where it hung.
    # Each holder takes a few descriptors, and the usual soft limit of 1024 is there only for select().
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        asyncio.run(
            daemon.run(daemon.Options(config, simulate, listen, socket, state_dir, history_dir, sysfs), settings)
        )
    except StartError as error:
        sys.exit(f"rdmad: {printable(str(error))}")
    # All is closed. An ordinary exit would now wait for any thread that a stuck device holds.
    os._exit(0)
