"""Tells when devices, links, addresses, routes or files may have changed. What changed is then read afresh."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from pyroute2.netlink import NETLINK_KOBJECT_UEVENT, NETLINK_ROUTE, rtnl

from rdmad.host import linux

_KERNEL_UEVENTS = 1
MAX_NOTICES_PER_WAKE = 256


def _watch(stack: ExitStack, protocol: int, groups: int, keyword: bytes, on_change: Callable[[], None]) -> None:
    sock = stack.enter_context(socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, protocol))
    sock.bind((0, groups))

    def drain() -> None:
        for _ in range(MAX_NOTICES_PER_WAKE):
            try:
                if keyword in sock.recv(8192):
                    on_change()
            except BlockingIOError:
                return
            except OSError:
                on_change()  # The socket overran, so something was missed.

    loop = asyncio.get_running_loop()
    loop.add_reader(sock, drain)
    stack.callback(loop.remove_reader, sock)


def watch_devices(stack: ExitStack, on_change: Callable[[], None]) -> None:
    """A removal shows first as a uevent: RDMA netlink's own notice waits until every program has let go."""
    _watch(stack, NETLINK_KOBJECT_UEVENT, _KERNEL_UEVENTS, b"SUBSYSTEM=infiniband", on_change)
    _watch(stack, NETLINK_ROUTE, rtnl.RTMGRP_LINK | rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV6_IFADDR, b"", on_change)


def watch_routes(stack: ExitStack, on_change: Callable[[], None]) -> None:
    groups = rtnl.RTMGRP_LINK | rtnl.RTMGRP_IPV4_ROUTE | rtnl.RTMGRP_IPV6_ROUTE | rtnl.RTMGRP_IPV4_RULE
    _watch(stack, NETLINK_ROUTE, groups, b"", on_change)


def watch_removals(stack: ExitStack, folder: Path, on_change: Callable[[], None]) -> None:
    """Tells once, when the folder or a file in it is deleted, moved or replaced."""
    descriptor, loop = linux.inotify_init(), asyncio.get_running_loop()
    stack.callback(os.close, descriptor)
    events = linux.IN_DELETE | linux.IN_DELETE_SELF | linux.IN_MOVED_FROM | linux.IN_MOVED_TO | linux.IN_MOVE_SELF
    linux.inotify_add_watch(descriptor, bytes(folder), events)

    def tell() -> None:
        loop.remove_reader(descriptor)
        on_change()

    loop.add_reader(descriptor, tell)
    stack.callback(loop.remove_reader, descriptor)
