"""`rdmactl health`: one line and an exit status, for a scheduler. Every node runs it often, so it loads little."""

import json
import socket
import sys
from pathlib import Path

import click

from rdmad.cli.doctor.verdict import DAEMON_SECONDS, Verdict, findings_in, verdict_of
from rdmad.cli.json_output import json_option, print_json
from rdmad.protocol.text import printable
from rdmad.runtime.locations import CONFIG_PATH, daemon_sockets

MAX_LINE_CHARACTERS = 240
MAX_REPLY_BYTES = 1 << 20
_CALL = b'{"method": "io.rdmad.Broker.ListFindings", "parameters": {"scope": "node"}}\0'


def _ask_daemon() -> Verdict:
    """With no event loop and no models. Where it fails, `own_look` finds out why."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(DAEMON_SECONDS)
        sock.connect(daemon_sockets()[0])
        sock.sendall(_CALL)
        reply = b""
        while not reply.endswith(b"\0") and (more := sock.recv(MAX_REPLY_BYTES - len(reply))):
            reply += more
    return verdict_of(findings_in(json.loads(reply[:-1])["parameters"]))


def _judge(config_path: Path | None, sysfs: Path | None, clear: str | None, was: str | None) -> Verdict:
    hangs = False
    if (config_path, sysfs, clear, was) == (None,) * 4:
        try:
            return _ask_daemon()
        except (OSError, ValueError, KeyError) as error:
            hangs = isinstance(error, TimeoutError)
    from rdmad.cli.doctor.own_look import look

    return look(config_path, sysfs, clear, was, hangs)


@click.command()
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help=f"Default: the daemon's, or with no daemon {CONFIG_PATH}.",
)
@click.option("--sysfs", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Examine a captured tree.")
@click.option(
    "--clear", metavar="SUBJECT", help="First forget the losses, flaps and errors of a DEVICE, a DEVICE/PORT, or all."
)
@click.option(
    "--was", metavar="LINE", help="Exit 0 only on evidence that what this earlier line said is over. It may take 40 s."
)
@json_option
def health(config_path: Path | None, sysfs: Path | None, clear: str | None, was: str | None, as_json: bool) -> None:
    """Say in one line, within 3 s, whether this node is fit for jobs. No job's own trouble counts.

    Exits 0 if it is fit, 1 if it is not, and 2 if that cannot be told.
    """
    status, line, findings = _judge(config_path, sysfs, clear, was)
    if as_json:
        verdict = ("fit", "unfit", "unknown")[status]
        print_json({"verdict": verdict, "line": line, "findings": [each._asdict() for each in findings]})
    else:
        click.echo(printable(line)[:MAX_LINE_CHARACTERS])
    sys.exit(status)
