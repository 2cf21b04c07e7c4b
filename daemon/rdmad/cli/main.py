"""The `rdmactl` command."""

import io
import os
import sys

import click

from rdmad.cli import echo, explain, holders, inventory, jobs, mad, run, sim, top
from rdmad.cli.doctor.command import doctor
from rdmad.cli.doctor.health import health
from rdmad.cli.selftest.command import selftest

EXAMPLES = """\b
Examples:
  rdmactl run -- ib_write_bw              keep an unmodified program alive
  rdmactl doctor                          why does my job get "Cannot allocate memory"?
  rdmactl doctor --job slurm:106          why did that job die?
  rdmactl health                          is this node fit for jobs?
  rdmactl connections --transport tcp     which connections fell back, and why
  rdmactl serve 0.0.0.0:7000              on one host, and on another:
  rdmactl ping HOST:7000 --size 65536
  rdmactl sim fail-create sim0 --count 2  rehearse a shortage of memory
"""


@click.group(
    epilog=EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        run.run,
        inventory.status,
        inventory.devices,
        inventory.connections,
        holders.holders,
        jobs.jobs,
        jobs.incidents,
        jobs.refusals,
        top.top,
        explain.explain,
        doctor,
        health,
        selftest,
        inventory.pool,
        inventory.events,
        echo.serve,
        echo.ping,
        mad.mad,
        sim.sim,
    ],
)
@click.option(
    "--socket",
    type=click.Path(readable=False),
    metavar="PATH",
    help="The daemon's socket. Default: $RDMAD_SOCKET, or the usual one.",
)
@click.version_option(package_name="rdmad")
def main(socket: str | None) -> None:
    """Look at rdmad, and try it out."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack the letters of another user's names.
    if socket:
        os.environ["RDMAD_SOCKET"] = socket
