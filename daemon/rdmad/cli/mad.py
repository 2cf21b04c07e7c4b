"""`rdmactl mad`: management datagrams."""

import struct
from typing import Any

import click
from rich.table import Table

import rdmad
from rdmad.cli.common import Row, list_all, number, run_async, show, table
from rdmad.cli.json_output import json_option, print_json
from rdmad.protocol.mads import GET, TRAP
from rdmad.protocol.text import size_text

_HEADER = struct.Struct(">BBBBHHQHHI")  # base version, class, version, method, status, -, transaction, attribute, ...
_NODE_DESCRIPTION = 0x0010


port_options = [
    click.Option(["--device"], metavar="NAME", help="Default: the first InfiniBand device."),
    click.Option(["--port"], default=1, show_default=True),
]


@click.group()
def mad() -> None:
    """Watch, list and send management datagrams."""


def queues_table(found: list[Row]) -> Table:
    rows = [
        (
            each["id"],
            each["holder"],
            f"{each['device']}/{each['port']}" + " (simulated)" * each["simulated"],
            f"{each['mgmt_class']:#04x}",
            f"{each['queued']} ({size_text(each['queued_bytes'])})",
            each["high_water"],
            each["dropped"],
            each["timeouts"],
            next((source["gid"] or f"LID {source['lid']}" for source in each["noisiest"]), None),
        )
        for each in found
    ]
    return table(("ID", "HOLDER", "PORT", "CLASS", "QUEUED", "PEAK", "DROPPED", "TIMEOUTS", "NOISIEST"), rows)


@mad.command("list")
@json_option
@run_async
async def list_queues(as_json: bool) -> None:
    """List the subscriptions, with their depths and drops."""
    page = await list_all("ListMadQueues")
    print_json(page) if as_json else show(queues_table(page["items"]) if page["items"] else "No subscriptions.")


@mad.command(params=[*port_options])
@click.argument("mgmt_class", type=number, metavar="CLASS")
@click.option(
    "--method", "methods", type=number, multiple=True, metavar="N", help="May be repeated. Default: 5 (Trap)."
)
@click.option("--class-version", type=int)
@click.option("--max-messages", type=int, metavar="N")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after this many.")
@json_option
@run_async
async def watch(methods: tuple[int, ...], count: int | None, as_json: bool, **request: Any) -> None:
    """Print the MADs of a CLASS, such as 0x09, as they arrive. No other program can have them meanwhile."""
    seen = 0
    async with await rdmad.subscribe_mads(methods=methods or [TRAP], **request) as subscription:
        try:
            async for message in subscription:
                _, mgmt_class, _, method, _, _, transaction, attribute, _, _ = _HEADER.unpack_from(message.mad)
                text = (
                    f"{message.gid or f'LID {message.lid}'}: class {mgmt_class:#04x} method {method:#04x} "
                    f"attribute {attribute:#06x} transaction {transaction:#x}, {len(message.mad)} bytes"
                )
                click.echo(message.model_dump_json() if as_json else text)
                if (seen := seen + 1) == count:
                    break
        finally:
            if dropped := (await subscription.state()).dropped:
                click.echo(f"{dropped} were dropped.", err=True)


@mad.command(params=[*port_options])
@click.argument("lid", type=number, metavar="LID")
@click.option("--timeout-ms", type=click.IntRange(1), default=1000, show_default=True)
@json_option
@run_async
async def query(device: str | None, port: int, lid: int, timeout_ms: int, as_json: bool) -> None:
    """Read the description of the node at a LID."""
    async with await rdmad.subscribe_mads(device, 0x01, port=port, methods=[]) as subscription:
        await subscription.send(
            _HEADER.pack(1, 0x01, 1, GET, 0, 0, 1, _NODE_DESCRIPTION, 0, 0), lid, timeout_ms=timeout_ms
        )
        answer = await subscription.receive()
    status = _HEADER.unpack_from(answer.mad)[4]
    failure = f"LID {lid} answered with status {status:#06x}" if status else None
    if answer.status == "timed_out":
        failure = f"the query to LID {lid} timed out after {timeout_ms} ms"
    description = None if failure else answer.mad[64:128].partition(b"\0")[0].decode(errors="replace")
    if as_json:
        print_json({"lid": lid, "status": answer.status, "description": description})
    if failure:
        raise click.ClickException(failure)
    if not as_json:
        show(f"LID {lid}: {description}")
