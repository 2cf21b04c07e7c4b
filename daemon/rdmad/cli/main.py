"""The `rdmactl` command."""

import importlib
import io
import os
import sys
from collections.abc import Iterator, Mapping

import click

# Each command's module. It is loaded only when that command is asked for.
MODULES = {
    **{name: name for name in ("run", "holders", "top", "explain", "mad", "sim")},
    **dict.fromkeys(("status", "devices", "connections", "pool", "events"), "inventory"),
    **dict.fromkeys(("jobs", "incidents", "refusals"), "jobs"),
    **dict.fromkeys(("serve", "ping"), "echo"),
    "doctor": "doctor.command",
    "health": "doctor.health",
    "selftest": "selftest.command",
}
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


class _Commands(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = getattr(importlib.import_module(f"rdmad.cli.{MODULES[name]}"), name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(MODULES)

    def __len__(self) -> int:
        return len(MODULES)


@click.group(epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}, commands=_Commands())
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
