"""Tells when devices, links, addresses or routes may have changed. What changed is then read afresh."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack

from pyroute2.netlink import NETLINK_KOBJECT_UEVENT, NETLINK_ROUTE, rtnl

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
