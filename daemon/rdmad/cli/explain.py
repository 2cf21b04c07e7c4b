"""`explain`: what a request would get."""

from typing import Any

import click

from rdmad.cli.common import call, request_options, run_async, show, table
from rdmad.cli.json_output import json_option, print_json


@click.command()
@click.option("--pid", type=int, help="Ask as this process, with its limits and quotas. Default: as rdmactl.")
@click.option("--holder", metavar="NAME", help="Ask as this HTTP holder.")
@request_options
@click.option("--min-send-wr", type=int, metavar="N")
@click.option("--min-recv-wr", type=int, metavar="N")
@click.option("--inline", type=int, metavar="BYTES")
@click.option("--min-inline", type=int, metavar="BYTES")
@click.option("--block-size", type=int, metavar="BYTES")
@click.option("--unpooled", "pooled", flag_value=False, default=True)
@click.option("--peer", metavar="ADDRESS")
@json_option
@run_async
async def explain(as_json: bool, **request: Any) -> None:
    """Show the ladder that a request would get now, without taking anything."""
    found = await call("Explain", **request)
    if as_json:
        print_json(found)
        return
    rows = [
        (each["device"], f"{each['send_wr']}/{each['recv_wr']}", each["refused"] or "ok") for each in found["attempts"]
    ]
    if rows:
        show(table(("DEVICE", "RUNG", "ANSWER"), rows), "")
    show(found["detail"])
