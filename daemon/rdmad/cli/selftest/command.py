"""The command, and its report."""

import asyncio
import contextlib
import logging
import sys

import click

from rdmad.cli.common import COULD_NOT_CHECK, Row, number, show, table
from rdmad.cli.json_output import json_option, print_json
from rdmad.protocol.errors import Error
from rdmad.protocol.text import printable, split_address

DEFAULT_PORT = 7000

_VERDICTS = {
    "ok": "Nothing failed, and the device is as rdmad's profile says.",
    "differs": "Nothing failed, but something differs from what rdmad expects. Please put this in a bug report.",
    "failure": "A check failed. If neither its detail nor `rdmactl doctor` explains it, please report a bug.",
}


def _peer(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    try:
        has_port = text.count(":") == 1 or "]:" in text
        host, port = split_address(text) if has_port else (text.strip("[]"), DEFAULT_PORT)
        if not host.encode("idna"):
            raise ValueError("should name a host")
    except ValueError as error:
        raise click.BadParameter(printable(str(error))) from error
    return host, port


def _named(facts: Row, *names: str) -> str:
    return ", ".join(f"{name} {facts[name]}" for name in names if facts[name])


def _print(report: Row) -> None:
    show(_named(report, "rdmad", "kernel", "machine", "libibverbs"))
    rows = []
    for device in report["devices"]:
        facts = _named(device, "driver", "firmware", "board", "pci_vendor", "pci_device")
        show(f"{device['name']}{' (simulated)' * device['simulated']}: {facts}")
        for port in device["ports"]:
            rate = f", {port['rate_gbps']:g} Gb/s" if port["rate_gbps"] else ""
            show(
                f"  port {port['number']}: {port['state']}, {port['link_layer']}{rate}, MTU {port['mtu'] or 'unknown'}"
            )
        rows += [(device["name"], *check.values()) for check in device["checks"]]
    rows += [(None, *check.values()) for check in report["checks"]]
    show("", table(("DEVICE", "CHECK", "RESULT", "DETAIL"), rows), "", _VERDICTS[report["result"]])


@click.command()
@click.argument("peer", required=False, metavar="[HOST[:PORT]]", callback=_peer)
@click.option("--device", metavar="NAME", help="Test this device. Default: one of each driver.")
@click.option("--pkey", type=number, metavar="KEY", help="The InfiniBand partition. Default: from the config.")
@json_option
def selftest(peer: tuple[str, int] | None, device: str | None, pkey: int | None, as_json: bool) -> None:
    """Check this host's adapter against what rdmad assumes of it. It changes nothing on the host.

    With HOST, it also tests the way there, where `rdmactl serve 0.0.0.0:7000` must be running.
    Exits 0 if nothing failed, 1 for a failure, and 2 if there was nothing to test.
    """
    from rdmad.cli.selftest.suite import run_all  # No other command needs the verbs.

    logging.getLogger("rdmad").setLevel(logging.ERROR)
    try:
        with contextlib.ExitStack() as stack:
            report = asyncio.run(run_all(stack, device, pkey, peer))
    except (Error, OSError) as error:
        if as_json:
            print_json({"result": "unknown", "error": str(error)})
        click.echo(f"Could not test: {printable(str(error))}", err=True)
        sys.exit(COULD_NOT_CHECK)
    print_json(report) if as_json else _print(report)
    sys.exit(int(report["result"] == "failure"))
