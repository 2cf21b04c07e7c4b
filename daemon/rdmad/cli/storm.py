"""`rdmactl sim storm`: what a switch failure costs, with the pool and without."""

import time
from collections.abc import Iterable

import click
from rich.console import Console
from rich.progress import Progress

from rdmad.cli.common import Row, open_socket, run_async, show, table
from rdmad.cli.json_output import json_option, print_json
from rdmad.protocol.text import size_text
from rdmad.runtime.daemon_socket import DaemonSocket


async def _take(daemon: DaemonSocket, method: str, parameters: Row) -> Row:
    grant: Row = (await daemon.call(method, parameters))["connection"]
    if grant["state"] == "offered":
        grant = (await daemon.call("Confirm", {"id": grant["id"]}))["connection"]
    return grant


async def _round(daemon: DaemonSocket, request: Row, count: int, max_order: int | None, progress: Progress) -> Row:
    label = "pooled" if request["pooled"] else "unpooled"

    async def fault(kind: str, **fields: object) -> None:
        await daemon.call("InjectFault", {"name": request["device"], "kind": kind, **fields})

    async def take_all(method: str, calls: Iterable[Row], what: str) -> list[Row]:
        return [
            await _take(daemon, method, each) for each in progress.track(list(calls), description=f"{label}: {what}")
        ]

    await fault("restore")
    opened = await take_all("Open", [request] * count, "opening")
    try:
        before = (await daemon.call("GetPool", {}))["pool"]
        await fault("port_down")
        if max_order is not None:
            await fault("fragment", max_order=max_order)
        await fault("port_up")
        started = time.perf_counter()
        grants = await take_all("Retry", ({"id": each["id"]} for each in opened), "returning")
        seconds = time.perf_counter() - started
        after = (await daemon.call("GetPool", {}))["pool"]
    finally:
        if daemon.is_open:
            await fault("restore")
            for each in opened:
                await daemon.call("Close", {"id": each["id"]})
    back = [each for each in grants if each["transport"] == "rdma"]
    # An unpooled holder allocates and registers its rings anew, so these figures follow from its grants.
    own_rings = [] if request["pooled"] else back
    new_slabs = after["slabs_made"] - before["slabs_made"]
    return {
        "connections": count,
        "on_rdma_before": sum(each["transport"] == "rdma" for each in opened),
        "back_on_rdma": len(back),
        "at_full_depth": sum(each["send_wr"] == request["send_wr"] for each in back),
        "seconds": round(seconds, 3),
        "new_slabs": new_slabs,
        "new_registrations": after["registrations_made"] - before["registrations_made"] + len(own_rings),
        "contiguous_allocations": 2 * len(own_rings),
        "allocated_bytes": new_slabs * after["slab_bytes"]
        + sum((each["send_wr"] + each["recv_wr"]) * each["block_size"] for each in own_rings),
    }


@click.command()
@click.option(
    "--connections", "-n", "count", type=click.IntRange(1, 1_000_000), default=1000, show_default=True, metavar="N"
)
@click.option("--device", default="sim0", show_default=True, help="Its faults are cleared.")
@click.option("--send-wr", default=64, show_default=True)
@click.option("--recv-wr", default=192, show_default=True)
@click.option("--block-size", default=256, show_default=True)
@click.option("--max-order", type=int, help="Also fragment memory to this order while the port is down.")
@json_option
@run_async
async def storm(count: int, max_order: int | None, as_json: bool, **request: object) -> None:
    """Open N connections, fail the port, restore it, and see them return."""
    console = Console(stderr=True)
    async with open_socket() as daemon:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            results = {
                name: await _round(
                    daemon, request | {"pooled": pooled, "will_confirm": True}, count, max_order, progress
                )
                for name, pooled in (("pooled", True), ("unpooled", False))
            }
    if as_json:
        print_json({"simulated": True, **results})
        return
    for result in results.values():
        result["allocated"] = size_text(result.pop("allocated_bytes"))
    rows = [
        (key.replace("_", " ").replace("rdma", "RDMA"), *(each[key] for each in results.values()))
        for key in results["pooled"]
    ]
    show(table(("AFTER A SIMULATED PORT FLAP", "POOLED", "UNPOOLED"), rows))
