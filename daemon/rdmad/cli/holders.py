"""`holders`: who holds what."""

import time
from operator import itemgetter

import click
from rich.table import Table

from rdmad.cli.common import ROWS_FOR_PEOPLE, Row, cut_table_note, list_all, run_async, show, table
from rdmad.cli.json_output import json_option, print_json
from rdmad.protocol.identity import short_id
from rdmad.protocol.text import size_text
from rdmad.protocol.usage import HOLDER_RANK

LOWER_BOUNDS = (
    "QPs, CQs and MRs are the kernel's counts, and lower bounds: objects made through DEVX show only as pinned memory."
)


def _job(holder: Row) -> str | None:
    return short_id(holder["job"]) if holder["job"] else holder["unit"]


def _limits(found: list[Row]) -> list[str]:
    lines = (
        "Cgroup {cgroup} has {used} of {limit} {resource} on {device}.".format_map(limit)
        for holder in found
        for device in holder["devices"]
        for limit in device["cgroup_limits"]
    )
    return list(dict.fromkeys(lines))[:ROWS_FOR_PEOPLE]


def _memlock(holder: Row) -> str | None:
    if holder["kind"] != "process":
        return None
    limit = holder["memlock_limit_bytes"]
    return "unlimited" if limit is None or holder["memlock_exempt"] else size_text(limit)


def holders_table(found: list[Row], most: int, *, peaks: bool = False) -> Table:
    def row(holder: Row) -> tuple[object, ...]:
        source = holder["peak"] if peaks else holder
        counts = (source[key] for key in ("connections", "qps", "cqs", "mrs"))
        sizes = (size_text(source[key]) for key in ("locked_bytes" if peaks else "granted_bytes", "pinned_bytes"))
        who = (holder["name"], holder["user"] or holder["uid"], holder["command"], _job(holder))
        ago = [f"{time.time() - holder['exited_at']:.0f} s ago"] if peaks else []
        return (*who, *counts, *sizes, _memlock(holder), *ago)

    # A daemon that an upgrade has not restarted yet may lack this field.
    found = [{"granted_bytes": each["locked_bytes"]} | each for each in found]
    headings = ("HOLDER", "USER", "COMMAND", "JOB", "CONNS", "QPS", "CQS", "MRS", "GRANTED", "PINNED", "MEMLOCK")
    ordered = found[::-1] if peaks else sorted(found, key=itemgetter(*HOLDER_RANK), reverse=True)
    title = "Exited, with their peaks" if peaks else None
    return table((*headings, *["EXITED"] * peaks), map(row, ordered[:most]), title)


@click.command()
@click.option("--exited", is_flag=True, help="The last holders that exited, with their peaks.")
@click.option("--device", metavar="NAME")
@json_option
@run_async
async def holders(exited: bool, device: str | None, as_json: bool) -> None:
    """Show who holds what, whether or not they use rdmad. The largest come first."""
    page = await list_all("ListHolders", state="exited" if exited else "live", device=device)
    if as_json:
        print_json(page)
    elif not page["items"]:
        show("No holder has exited." if exited else "Nobody holds anything. For jobs that are gone: --exited")
    else:
        refused = [
            f"{each['name']} went without one-sided RDMA {each['pins_refused']} times: {each['last_pin_refusal']}."
            for each in page["items"]
            if each["pins_refused"]
        ][:ROWS_FOR_PEOPLE]
        show(
            holders_table(page["items"], ROWS_FOR_PEOPLE, peaks=exited),
            *refused,
            *_limits(page["items"]),
            LOWER_BOUNDS,
            *cut_table_note(page),
        )
