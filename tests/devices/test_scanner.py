"""Real devices as they come and go, with a made-up sysfs and netlink, and the simulated provider for libibverbs."""

import errno
import threading

import pytest

from rdmad.devices.scanner import Scanner
from rdmad.host.rdma_netlink import Link
from rdmad.verbs.profiles import PROFILES
from rdmad.verbs.simulated.context import Context
from tests.support.bench import Bench
from tests.support.pairs import until
from tests.support.sysfs import write_device


class Host:
    def __init__(self, root):
        self.root = root
        self.bench = Bench("simulate.device = []")
        self.links = {}
        self.open_contexts = 0
        self.before_open = lambda index: None
        self.scanner = Scanner(self.bench.broker.devices, root, lambda: list(self.links.values()), self._open)

    def _open(self, index):
        self.before_open(index)
        context = Context(PROFILES["mlx5"])
        self.open_contexts += 1
        context.close = lambda: setattr(self, "open_contexts", self.open_contexts - 1)
        return context

    def plug(self, index, name, driver="mlx5", protocol="roce", **options):
        self.links[index] = Link(index, name, protocol, driver, {})
        return write_device(self.root, name, **options)

    async def grant(self, **request):
        await self.scanner.scan(changed=True)
        await until(lambda: sum(bool(each.look) for each in self.scanner._watched.values()) <= request.get("stuck", 0))
        return self.bench.show(self.bench.open())


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


async def test_a_device_that_was_opened_too_early_joins_on_a_later_scan(host):
    def not_yet(index):
        host.before_open = lambda index: None
        raise OSError(errno.ENOENT, "no such file")

    host.before_open = not_yet
    host.plug(1, "mlx5_0")
    assert "could not be opened" in (await host.grant()).detail
    grant = await host.grant()
    assert (grant.device, grant.simulated, grant.mtu, host.open_contexts) == ("mlx5_0", False, 4096, 0)


async def test_netlink_tells_of_a_removal_while_sysfs_still_shows_the_device(host):
    host.plug(1, "mlx5_0")
    first = await host.grant()
    del host.links[1]
    assert (await host.grant()).reason == "no_device"
    assert host.bench.show(host.bench.books.bookings[first.id]).reason == "no_device"
    assert host.open_contexts == 0


async def test_a_rename_keeps_the_driver_and_the_connections(host):
    folder = host.plug(1, "hfi1_0", "hfi1")
    first = await host.grant()
    folder.rename(folder.with_name("opap129s"))
    host.links[1] = host.links[1]._replace(name="opap129s")
    second = await host.grant()
    assert (second.device, second.device_id, second.inline) == ("opap129s", first.device_id, 0)
    assert host.bench.show(host.bench.books.bookings[first.id]).state == "active"


async def test_gid_slots_that_fail_to_read_are_passed_over(host):
    unreadable = [(index, "::ffff:10.9.9.9" if index % 2 else None, None) for index in range(6)]
    host.plug(1, "mlx5_0", gids=[*unreadable, (6, "::", None), (7, "::ffff:10.0.0.7", "RoCE v2")])
    assert (await host.grant()).gid_index == 7


async def test_iwarp_is_listed_and_says_why_it_gets_no_grants(host):
    host.plug(1, "irdma0", "irdma", "iw")
    assert "this is iWARP" in (await host.grant()).detail


async def test_a_stuck_device_stalls_no_other_and_takes_one_thread(host):
    release, stuck_calls = threading.Event(), []
    host.before_open = lambda index: index == 1 and (stuck_calls.append(1) or release.wait(60))
    host.plug(1, "stuck")
    host.plug(2, "well")
    try:
        assert [(await host.grant(stuck=1)).device for _ in range(3)] == ["well"] * 3
        assert len(stuck_calls) == 1
    finally:
        release.set()
    await host.grant()
