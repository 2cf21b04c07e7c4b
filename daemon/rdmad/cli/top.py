"""`top`: the other commands' tables, live."""

import asyncio
import time

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from rdmad.cli.common import Row, call, list_all, run_async, show, table
from rdmad.cli.holders import holders_table
from rdmad.cli.inventory import devices_table, status_table
from rdmad.cli.jobs import jobs_table
from rdmad.cli.json_output import json_option, print_json
from rdmad.cli.mad import queues_table

ROWS_IN_TOP = 15


async def _snapshot() -> Row:
    lists = {"devices": "ListDevices", "holders": "ListHolders", "mad_queues": "ListMadQueues", "jobs": "ListJobs"}
    found = {name: (await list_all(method))["items"] for name, method in lists.items()}
    return await call("GetStatus") | found


def _screen(snapshot: Row) -> list[Table | str]:
    parts: list[Table | str] = [status_table(snapshot["status"]), "", devices_table(snapshot["devices"])]
    if snapshot["jobs"]:
        parts += ["", jobs_table(snapshot["jobs"], ROWS_IN_TOP)]
    if snapshot["holders"]:
        parts += ["", holders_table(snapshot["holders"], ROWS_IN_TOP)]
    if snapshot["mad_queues"]:
        parts += ["", queues_table(snapshot["mad_queues"][:ROWS_IN_TOP])]
    if recent := snapshot["status"]["recent_fallbacks"][:5]:
        rows = [
            (time.strftime("%X", time.localtime(each["time"])), each["holder"], each["reason"], each["detail"])
            for each in recent
        ]
        parts += ["", table(("FELL BACK", "HOLDER", "REASON", "DETAIL"), rows)]
    return parts


@click.command()
@click.option("--interval", type=click.FloatRange(0.1, 3600), default=1, show_default=True, metavar="SECONDS")
@json_option
@run_async
async def top(interval: float, as_json: bool) -> None:
    """Watch devices, jobs, holders and fallbacks until Ctrl-C. With no terminal, or --json, it shows them once."""
    console, snapshot = Console(), await _snapshot()
    if as_json or not console.is_terminal:
        print_json(snapshot) if as_json else show(*_screen(snapshot))
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(Group(*_screen(snapshot)), refresh=True)
            await asyncio.sleep(interval)
            snapshot = await _snapshot()
