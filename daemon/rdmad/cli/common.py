"""What the commands share: the socket to the daemon, and output for people."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from typing import Any, ParamSpec

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rdmad.protocol.base import MAX_PAGE_ITEMS
from rdmad.protocol.errors import Error
from rdmad.protocol.text import printable, split_address
from rdmad.runtime.daemon_socket import DaemonSocket, NoDaemon
from rdmad.runtime.locations import daemon_sockets

Arguments = ParamSpec("Arguments")
Row = dict[str, Any]

ROWS_FOR_PEOPLE = 200
UNSERVED_RELEASES = ("0.1.0",)
ONLY_OWN = "Only your own jobs are shown, since you are not in the group of the daemon's socket."
COULD_NOT_CHECK = 2  # An exit status.


_STYLES = {
    **dict.fromkeys(("active", "rdma", "ok"), "green"),
    **dict.fromkeys(("tcp", "offered", "warning", "differs"), "yellow"),
    **dict.fromkeys(("down", "interrupted", "failure"), "red"),
}


class Address(click.ParamType[tuple[str, int]]):
    name = "HOST:PORT"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, int]:
        try:
            return split_address(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def number(text: str) -> int:
    """Decimal, or hexadecimal with 0x."""
    return int(text, 0)


def run_async(command: Callable[Arguments, Coroutine[Any, Any, None]]) -> Callable[Arguments, None]:
    @functools.wraps(command)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        try:
            asyncio.run(command(*arguments, **options))
        except NoDaemon as error:
            raise click.ClickException(
                f"{printable(str(error))}. Is it running? To try it: rdmad --simulate"
            ) from error
        except BrokenPipeError:
            raise  # click ends quietly on this, as in `rdmactl connections | head`.
        except (Error, OSError) as error:
            raise click.ClickException(printable(str(error))) from error

    return run


@contextlib.asynccontextmanager
async def open_socket() -> AsyncIterator[DaemonSocket]:
    with contextlib.closing(DaemonSocket(daemon_sockets())) as daemon:
        if (version := (await daemon.call("org.varlink.service.GetInfo", {}))["version"]) in UNSERVED_RELEASES:
            raise NoDaemon(f"the daemon is of an older release, {version}; upgrade it")
        yield daemon


async def call(method: str, **parameters: object) -> Row:
    async with open_socket() as daemon:
        return await daemon.call(method, parameters)


async def list_all(method: str, limit: int | None = None, **filters: object) -> Row:
    """Follows the cursor to the end, or to `limit` items."""
    items: list[Row] = []
    cursor = None
    async with open_socket() as daemon:
        while True:
            wanted = min(MAX_PAGE_ITEMS, limit - len(items)) if limit else MAX_PAGE_ITEMS
            page = await daemon.call(method, {"limit": wanted, "cursor": cursor, **filters})
            items += page["items"]
            if not (cursor := page["next"]) or len(items) == limit:
                return page | {"items": items}


def cell(value: object) -> Text:
    """Always plain text: rich would read markup in a str, and a terminal would obey escapes."""
    if isinstance(value, Text):
        return value
    text = "-" if value is None else printable(str(value))
    return Text(text, style=_STYLES.get(text, ""))


def table(headings: Sequence[str], rows: Iterable[Iterable[object]], title: str | None = None) -> Table:
    result = Table(
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        show_header=any(headings),
    )
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(cell, row))
    return result


def show(*parts: Table | Text | str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # One row on one line, for grep.
    for part in parts:
        console.print(cell(part) if isinstance(part, str) else part)


def cut_table_note(page: Row) -> list[str]:
    return [f"{ROWS_FOR_PEOPLE} of {page['total']} shown. Use --json for all."] * (page["total"] > ROWS_FOR_PEOPLE)


def request_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--no-fallback", "fallback", flag_value=False, default=True, help="Fail rather than use TCP."),
        click.option("--device", metavar="NAME", help="Use this device and no other."),
        click.option("--pkey", type=number, metavar="KEY", help="The InfiniBand partition. Default: from the config."),
        click.option("--recv-wr", type=int, metavar="N", help="Depth of the receive queue."),
        click.option("--send-wr", type=int, metavar="N", help="Depth of the send queue."),
    ):
        command = option(command)
    return command
