"""Holders in a network namespace of their own, and the interfaces that pods bring with them."""

import asyncio
import contextlib
import ctypes
import subprocess
from ipaddress import ip_address

import pytest

from rdmad.client.rdma.path import RdmaPath
from rdmad.devices import scanner
from rdmad.host import networks, sysfs
from tests.support import links
from tests.support.bench import Bench
from tests.support.daemon import eventually
from tests.support.holders import Forked
from tests.support.pairs import exchange, pair, spy, until
from tests.support.unmodified import running

CLONE_NEWNET = 0x4000_0000


def sh(command):
    subprocess.run(command, shell=True, check=True)


def enter_own_namespace():
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    sh("ip link set lo up")


def test_exclusive_mode_is_seen(in_guest):
    """The kernel changes the mode only while there is no other namespace, so this comes first."""
    assert not sysfs.has_exclusive_namespaces(sysfs.LIVE_ROOT)
    links.rdma("system", "set", "netns", "exclusive")
    try:
        assert sysfs.has_exclusive_namespaces(sysfs.LIVE_ROOT)
    finally:
        links.rdma("system", "set", "netns", "shared")


def test_a_pod_with_no_address_on_any_device_uses_the_hosts(in_guest, daemon, device):
    async def steps():
        enter_own_namespace()
        async with pair(fallback=False) as (near, far):
            await exchange(near, far)
            yield near.grant.device

    with Forked(steps) as pod:
        assert next(pod) == device


def test_a_pod_is_given_the_port_and_gid_of_its_own_route(in_guest, daemon, device):
    """Soft-RoCE sends only from the host's namespace, so the grant is all that can be checked."""

    async def steps():
        enter_own_namespace()
        sh(
            "ip link add pod0 type dummy && ip addr add 10.244.0.5/24 dev pod0 && ip addr add 10.245.0.5/24 dev pod0"
            " && ip link set pod0 up && rdma link add vf0 type rxe netdev pod0"
        )
        yield
        connects = spy(pytest.MonkeyPatch(), RdmaPath, "connect")
        async with pair("10.245.0.5", timeout=6):
            await until(lambda: len(connects) >= 2)
            yield [(path.grant.device, path.grant.gid) for path, *_ in connects[:2]]

    with Forked(steps) as pod:
        next(pod)
        eventually(lambda: links.usable(daemon, "vf0"))
        assert next(pod) == [("vf0", "::ffff:af5:5")] * 2
    eventually(lambda: [each["name"] for each in daemon.get("/v1/devices")["items"]] == [device])


async def test_a_veth_has_no_gid_read_and_an_address_on_the_port_shows_at_once(in_guest, device, monkeypatch):
    monkeypatch.setattr(scanner, "READ_ALL_EVERY_POLLS", 1 << 30)
    pool = Bench("monitor_only = true\nsimulate.device = []").broker.devices
    watching = scanner.Scanner(pool)
    task = asyncio.create_task(watching.run())
    await watching.scanned_once.wait()
    readings, looks = spy(monkeypatch, sysfs, "read_ports"), spy(monkeypatch, sysfs, "read_beneath")
    try:
        sh("ip link add veth7 type veth peer name veth8 && ip addr add 10.9.0.1/24 dev veth7 && ip link del veth7")
        await until(lambda: len(looks) >= 2)
        assert not readings
        sh(f"ip addr add 192.0.2.77/24 dev {links.NETDEV}")
        await until(lambda: "192.0.2.77" in [str(gid.plain_address) for gid in pool.named(device).ports[1].gids])
        sh(f"ip addr del 192.0.2.77/24 dev {links.NETDEV}")
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def test_another_namespaces_addresses_and_routes_are_read_with_no_privilege(in_guest):
    script = (
        "ip link add d0 type dummy; ip link set d0 up; ip address add 10.7.0.2/24 dev d0; "
        "ip address add fd00::2/64 dev d0 nodad; ip route add 10.8.0.0/16 via 10.7.0.1; echo; read -r line"
    )
    with running("unshare", "--net", "sh", "-c", script) as pod:
        pod.stdout.readline()
        network = networks.network_of(pod.pid)
    assert {"10.7.0.2", "fd00::2"} <= set(map(str, network.addresses))
    routed = [
        any(ip_address(peer) in each for each in network.routes)
        for peer in ("10.8.1.1", "fd00::9", "10.9.0.1", "fd01::9")
    ]
    assert (routed, networks.network_of(pod.pid)) == ([True, True, False, False], None)
