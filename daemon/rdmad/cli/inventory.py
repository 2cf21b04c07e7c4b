"""Commands that show what the daemon's books say."""

import json

import click
from rich.table import Table

from rdmad.cli.common import ONLY_OWN, ROWS_FOR_PEOPLE, Row, call, list_all, open_socket, run_async, show, table
from rdmad.cli.json_output import json_option, print_json
from rdmad.diagnosis.checks.daemon import blind_spots
from rdmad.protocol.identity import short_id
from rdmad.protocol.text import printable, size_text
from rdmad.protocol.usage import Status


def budget_text(budget: Row) -> str:
    return f"{size_text(budget['used_bytes'])} of {size_text(budget['limit_bytes'])}"


def _by_reason(counts: Row) -> str:
    return ", ".join(f"{reason} {count}" for reason, count in counts.items())


def _quota_text(quota: Row) -> str:
    of_count = "" if quota["max_connections"] is None else f" of {quota['max_connections']}"
    size = size_text(quota["used_bytes"]) if quota["limit_bytes"] is None else budget_text(quota)
    parts = [f"{quota['connections']}{of_count} connections", size]
    if quota["job"]:
        parts[-1] += f" in the largest, {short_id(quota['job'])}"
    if quota["memlock_bytes"] is not None:
        parts.append(f"memlock {size_text(quota['memlock_bytes'])}")
    parts += [f"{key}={quota[key]}" for key in ("hca_handle", "hca_object") if quota[key] is not None]
    return f"{quota['subject']}: {', '.join(parts)}"


def status_table(found: Row) -> Table:
    rows = [
        (
            "rdmad",
            f"{found['version']}, {'ready' if found['ready'] else 'starting'}"
            + ", monitor only" * found["monitor_only"],
        ),
        ("devices", f"{found['devices']}{' (simulated)' if found['simulated'] else ''}"),
        ("holders", found["holders"]),
        ("connections", f"{found['rdma_connections']} on RDMA, {found['tcp_connections']} on TCP"),
        ("spare QPs", str(found["spare_qps"])),
        ("queue memory", budget_text(found["queue_memory"])),
        ("pool", budget_text(found["pool"])),
        ("fallbacks", _by_reason(found["fallbacks"]) or "none"),
    ]
    if refused := found["pins_refused"]:
        rows.append(("pins refused", f"{_by_reason(refused)}; see rdmactl holders"))
    rows += [
        ("jobs", found["live_jobs"]),
        ("refusals", _by_reason(found["refusals"]) or "none"),
        ("tracing", f"{found['tracing']}: {found['tracing_detail']}"),
    ]
    status = Status.model_validate(found)
    rows += [("not traced", gap) for gap in status.tracing_gaps]
    rows += [("warning", each.evidence) for each in blind_spots(status)]
    rows += [("shown", ONLY_OWN)] * (status.shown != "all")
    for quota in found["quotas"]:
        rows.append(("quota", _quota_text(quota)))
        rows += [("warning", text) for text in [quota["error"], *quota["warnings"]] if text]
    return table(("", ""), rows)


@click.command()
@json_option
@run_async
async def status(as_json: bool) -> None:
    """Show the daemon's totals and budgets."""
    found = (await call("GetStatus"))["status"]
    print_json(found) if as_json else show(status_table(found))


def devices_table(found: list[Row]) -> Table:
    rows = [
        (
            f"{device['name']}/{port['number']}" if port else device["name"],
            device["driver"] + " (simulated)" * device["simulated"],
            port.get("state"),
            port.get("link_layer"),
            f"{port['rate_gbps']:g} Gb/s" if port.get("rate_gbps") else None,
            device.get("firmware"),
            f"{device['max_send_wr']}/{device['max_recv_wr']}" if device["max_send_wr"] else None,
            device["max_inline"] if device["max_send_wr"] else None,
            device["connections"],
            f"{device['qps']}/{device['max_qp']}" if device["max_qp"] else None,
        )
        for device in found
        for port in device["ports"] or [{}]
    ]
    return table(("PORT", "DRIVER", "STATE", "LINK", "RATE", "FIRMWARE", "DEEPEST", "INLINE", "CONNS", "QPS"), rows)


@click.command()
@json_option
@run_async
async def devices(as_json: bool) -> None:
    """List the devices and their ports."""
    page = await list_all("ListDevices")
    if as_json:
        print_json(page)
    elif not page["items"]:
        show("This host has no RDMA device.")
    else:
        notes = [
            f"{each['name']} gets no grants: {each['unusable_because']}."
            for each in page["items"]
            if not each["usable"]
        ]
        show(devices_table(page["items"]), *notes)


def _rest_note(page: Row) -> list[str]:
    shown = len(page["items"])
    return [f"{shown} of {page['total']} shown. Use a filter, or --json for all."] if shown < page["total"] else []


@click.command()
@click.option("--state", type=click.Choice(["offered", "active", "interrupted"]))
@click.option("--transport", type=click.Choice(["rdma", "tcp"]))
@click.option("--device", metavar="NAME")
@click.option("--holder", metavar="NAME")
@json_option
@run_async
async def connections(as_json: bool, **filters: str | None) -> None:
    """List the connections, with the reason for any that is on TCP."""
    page = await list_all("ListConnections", None if as_json else ROWS_FOR_PEOPLE, **filters)
    if as_json:
        print_json(page)
        return
    rows = [
        (
            each["id"],
            each["holder"],
            each["state"],
            each["transport"],
            each["device"] and each["device"] + " (simulated)" * each["simulated"],
            None
            if each["send_wr"] is None
            else f"{each['send_wr']}/{each['recv_wr']}" + " (elastic)" * each["elastic"],
            each["reason"],
        )
        for each in page["items"]
    ]
    headings = ("ID", "HOLDER", "STATE", "OVER", "DEVICE", "DEPTHS", "REASON")
    show(table(headings, rows) if rows else "No connections.", *_rest_note(page))


@click.command()
@json_option
@run_async
async def pool(as_json: bool) -> None:
    """Show the DMA pool, and its use by holder."""
    found = (await call("GetPool"))["pool"]
    if as_json:
        print_json(found)
        return
    size = {key.removesuffix("_bytes"): size_text(value) for key, value in found.items() if key.endswith("_bytes")}
    totals = [
        ("in use", size["used"]),
        (
            "held",
            f"{size['held']} of {size['limit']}, in {found['slabs']} slabs with {found['registrations']} registrations",
        ),
        ("reserve", f"{size['reserve']} of {size['reserve_target']}, {size['reserve_huge']} on huge pages"),
        ("made so far", f"{found['slabs_made']} slabs, {found['registrations_made']} registrations"),
    ]
    show(table(("", ""), totals))
    if rows := [(each["holder"], size_text(each["used_bytes"]), each["slabs"]) for each in found["holders"]]:
        show("", table(("HOLDER", "IN USE", "SLABS"), rows))


@click.command()
@json_option
@run_async
async def events(as_json: bool) -> None:
    """Follow the daemon's events, one to a line."""
    async with open_socket() as daemon:
        async for reply in daemon.stream("Subscribe", {"all": True}):
            event = {name: value for name, value in reply["event"].items() if value is not None}
            if as_json:
                click.echo(json.dumps(event))
            else:
                click.echo(
                    printable(" ".join([event.pop("kind"), *(f"{name}={value!r}" for name, value in event.items())]))
                )
