from ipaddress import ip_address

import pytest

from rdmad.host.process import Facts
from rdmad.policy.gids import Route
from tests.support.bench import Bench
from tests.support.daemon import device

MLX5_TABLE = [
    (0, "fe80::1", "roce_v1"),
    (1, "fe80::1", "roce_v2"),
    (2, "10.0.0.1", "roce_v1"),
    (3, "10.0.0.1", "roce_v2"),
]
IRDMA_TABLE = [(0, "fe80::2", "roce_v2"), (1, "10.0.1.1", "roce_v2")]
IPV6_TABLE = [
    (0, "fe80::3", "roce_v1"),
    (1, "fe80::3", "roce_v2"),
    (2, "fd93::3", "roce_v1"),
    (3, "fd93::3", "roce_v2"),
]


def set_gids(bench, name, table):
    bench.fault(
        name, "set_gids", gids=[dict(zip(("index", "address", "type", "netdev"), row, strict=False)) for row in table]
    )


@pytest.fixture
def bench():
    return Bench(device("a", link_layer="ethernet", numa_node=0) + device("b", "irdma", numa_node=1))


def test_each_device_gets_its_own_routable_v2_gid(bench):
    set_gids(bench, "a", MLX5_TABLE)
    set_gids(bench, "b", IRDMA_TABLE)
    assert [bench.show(bench.open(device=name)).gid_index for name in "ab"] == [3, 1]


def test_an_ipv6_only_port_gets_its_global_address(bench):
    set_gids(bench, "a", IPV6_TABLE)
    assert bench.show(bench.open(device="a")).gid == "fd93::3"


def test_the_route_chooses_among_routable_gids(bench):
    set_gids(bench, "a", [*MLX5_TABLE, (4, "fd93::1", "roce_v2"), (5, "10.5.0.1", "roce_v2")])
    routes = [Route(ip_address("fd93::9")), Route(ip_address("10.5.0.9"), "vlan5", ip_address("10.5.0.1"))]
    assert [bench.show(bench.open(route=route, device="a")).gid_index for route in routes] == [4, 5]


def test_a_gid_that_moves_is_followed_and_old_connections_are_flagged(bench):
    set_gids(bench, "a", MLX5_TABLE)
    old = bench.open(device="a")
    set_gids(bench, "a", [*MLX5_TABLE[:2], (8, "10.0.0.1", "roce_v2")])
    grants = bench.show(old), bench.show(bench.open(device="a"))
    assert [(grant.gid_index, grant.gid_stale) for grant in grants] == [(3, True), (8, False)]


def test_route_beats_numa_node_beats_load(bench):
    assert [bench.show(bench.open()).device for _ in range(3)] == ["a", "b", "a"]
    bench.holder(1).facts = Facts(numa_node=1)
    assert [bench.show(bench.open(1)).device for _ in range(3)] == ["b"] * 3
    set_gids(bench, "a", [(0, "10.0.0.1", "roce_v2", "eth0")])
    assert bench.show(bench.open(1, Route(ip_address("10.0.0.9"), "eth0"))).device == "a"


def test_the_config_keeps_a_device_out_of_grants():
    bench = Bench('devices.no_grants = ["storage*"]\n' + device("storage0") + device("z"))
    assert [bench.show(bench.open()).device for _ in range(2)] == ["z", "z"]
    assert "config keeps it out" in bench.show(bench.open(device="storage0")).detail
