"""Makes TCP sockets. asyncio would too, but a fork could then copy one before it is guarded."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Iterable
from functools import partial
from typing import Any

from rdmad.client.threads import look_up
from rdmad.runtime import forks

# For a port that is free in every address family.
MAX_PORTS_TRIED = 16

Address = tuple[int, tuple[Any, ...]]  # family, and what `bind` or `connect` takes


async def _resolve(host: str | None, port: int, flags: int = 0) -> list[Address]:
    ask = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    if isinstance(port, int) and not 0 <= port <= 0xFFFF:
        raise OverflowError("port must be 0-65535")
    try:
        found = ask(flags=flags | socket.AI_NUMERICHOST | socket.AI_NUMERICSERV)
    except socket.gaierror:
        found = await look_up(partial(ask, flags=flags))
    return [(family, address) for family, _, _, _, address in found]


async def connected_socket(
    host: str, port: int, local_addr: tuple[str, int] | None
) -> tuple[socket.socket, tuple[str, int]]:
    """With the peer's address. The host's are tried in turn, and if all fail, it raises what the last one did."""
    own = dict(reversed(await _resolve(local_addr[0] or None, local_addr[1], socket.AI_PASSIVE))) if local_addr else {}
    failure = OSError(errno.EAFNOSUPPORT, f"local_addr has no address of a family that {host} has")
    for family, address in await _resolve(host, port):
        if local_addr and family not in own:
            continue
        try:
            with contextlib.ExitStack() as unless_connected:
                sock = unless_connected.enter_context(forks.new_socket(family))
                if local_addr:
                    sock.bind(own[family])
                await asyncio.get_running_loop().sock_connect(sock, address)
                unless_connected.pop_all()
                return sock, (address[0], address[1])
        except OSError as error:
            failure = error
    raise failure


def _bind_all(addresses: Iterable[Address], port: int, backlog: int, reuse_port: bool) -> list[socket.socket]:
    listening: list[socket.socket] = []
    failures = []
    with forks.postponed(), contextlib.ExitStack() as unless_all_bind:
        for family, (host, _, *scope) in addresses:
            try:
                sock = socket.create_server((host, port, *scope), family=family, backlog=backlog, reuse_port=reuse_port)
            except OSError as error:
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # As where IPv6 is turned off.
                    raise
                failures.append(error)
                continue
            listening.append(unless_all_bind.enter_context(forks.guard_socket(sock)))
            sock.setblocking(False)
            port = sock.getsockname()[1]
        if not listening:
            raise failures[0]
        unless_all_bind.pop_all()
    return listening


async def listening_sockets(
    hosts: Iterable[str | None], port: int, backlog: int, reuse_port: bool
) -> list[socket.socket]:
    """One for each address, all on the same port."""
    addresses = dict.fromkeys(
        [each for host in hosts for each in await _resolve(host or None, port, socket.AI_PASSIVE)]
    )
    port = next(iter(addresses))[1][1]
    for _ in range(0 if port else MAX_PORTS_TRIED - 1):
        try:
            return _bind_all(addresses, port, backlog, reuse_port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return _bind_all(addresses, port, backlog, reuse_port)
