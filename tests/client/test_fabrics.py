"""Two hosts, as two daemons, on a simulated fabric where not every port reaches every other."""

import contextlib
import json
import os
import socket
import time

import pytest

import rdmad
from rdmad.client.core import connector
from rdmad.client.core.segments import Segments
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.simulated.queue_pair import QueuePair
from tests.support.daemon import device
from tests.support.pairs import epoch_of, exchange, inner, on, path_of, spy, until


@pytest.fixture
def hosts(start_daemon, monkeypatch):
    """Takes the configs of the connector's host and the acceptor's, and gives a function that joins them."""

    def start(*configs):
        @contextlib.asynccontextmanager
        async def join(**options):
            monkeypatch.setenv("RDMAD_SOCKET", join.far.socket)
            async with await rdmad.listen("127.0.0.1", 0, **options) as listener:
                monkeypatch.setenv("RDMAD_SOCKET", join.near.socket)
                near = await rdmad.connect("127.0.0.1", listener.port, **options)
                async with near, await listener.accept() as far:
                    yield near, far

        join.near, join.far = map(start_daemon, configs)
        return join

    return start


def findings(daemon):
    return {each["id"]: each for each in json.loads(daemon.ctl("doctor", "--json", check=False).stdout)["findings"]}


@pytest.mark.parametrize(("path_mtu", "epochs"), [(2048, 2), (1024, 2), (512, 3), (256, 4)])
async def test_behind_a_narrow_hop_the_mtu_steps_down_and_doctor_says_so(hosts, path_mtu, epochs):
    join = hosts(device(profile="rxe", mtu=4096), device(profile="rxe", mtu=4096, path_mtu=path_mtu))
    for tries in (epochs, 1):
        async with join(fallback=False) as (near, far):
            await until(lambda: join.near.get("/v1/status")["narrow_paths"])
            await exchange(near, far, os.urandom(100_000))
            assert (near.grant.mtu, far.grant.mtu, epoch_of(near), near.stats().failovers) == (
                path_mtu,
                path_mtu,
                tries,
                0,
            )
    assert f"{path_mtu} to 127.0.0.1" in findings(join.near)["path_mtu"]["evidence"]


async def test_ports_whose_own_mtus_differ_are_no_narrow_path(hosts):
    join = hosts(device(mtu=4096), device(mtu=1024))
    async with join(send_wr=1, recv_wr=1) as (near, far):
        await exchange(near, far, os.urandom(100_000))
        assert (near.grant.mtu, epoch_of(near)) == (1024, 1)
    assert "path_mtu" not in findings(join.near)


async def test_blocks_too_small_to_prove_a_full_packet_step_down_after_failures(hosts):
    join = hosts(device(path_mtu=1024), device())
    async with join(block_size=512) as (near, far), far.expose(data := os.urandom(9000)) as window:
        for _ in range(3):
            await until(lambda: window.one_sided and near.transport == "rdma")
            await exchange(far, near)
            assert await near.read(window.token) == data
        assert (near.grant.mtu, near.stats().failovers, near.stats().one_sided_bytes) == (1024, 2, 9000)


@pytest.mark.parametrize("blocked", ["connector", "acceptor"])
async def test_a_loop_that_is_held_up_in_the_middle_of_the_proof_lowers_no_mtu(hosts, monkeypatch, blocked):
    join, ends, real = hosts(device(), device()), [], Segments.pack_probe
    monkeypatch.setattr(connector, "PROOF_SECONDS", 1)

    def pack_probe(segments):
        ends.append(segments)
        is_blocked = (segments is ends[0]) == (blocked == "connector") and len(set(ends)) <= 2
        if (sends := real(segments)) and is_blocked and segments.sent == 2:
            time.sleep(1.2)
        return sends

    monkeypatch.setattr(Segments, "pack_probe", pack_probe)
    async with join() as (near, far):
        await on("rdma", (near, far))
        assert (near.grant.mtu, far.grant.mtu) == (4096, 4096)
    assert not join.near.get("/v1/status")["narrow_paths"]


RAILS = device("rail0", subnet_prefix="fe80:0:0:1::") + device("rail1", subnet_prefix="fe80:0:0:2::")


@pytest.mark.parametrize(
    ("ours", "theirs", "used"),
    [
        (RAILS, device("front", "rxe") + device("other", subnet_prefix="fe80:0:0:2::"), ("rail1", "other")),
        (RAILS + device("roce", "rxe"), device("a", subnet_prefix="fe80:0:0:9::") + device("b", "mana"), ("roce", "b")),
        (device("roce", "irdma"), RAILS + device("roce", "irdma"), ("roce", "roce")),
    ],
)
async def test_ports_are_paired_by_link_layer_and_subnet_before_any_is_tried(hosts, monkeypatch, ours, theirs, used):
    connects = spy(monkeypatch, QueuePair, "connect")
    async with hosts(ours, theirs)() as (near, far):
        await exchange(near, far)
        assert ((near.grant.device, far.grant.device), len(connects)) == (used, 2)


async def test_with_no_fabric_in_common_it_is_tcp_with_that_reason_and_nothing_is_tried(hosts, monkeypatch):
    connects = spy(monkeypatch, QueuePair, "connect")
    async with hosts(RAILS, device(profile="rxe"))() as (near, far):
        await exchange(near, far)
        assert (near.grant.reason, far.grant.reason, connects) == ("other_fabric", "other_fabric", [])
        assert "ethernet" in near.grant.detail
        assert inner(near)._driver.core.negotiation.state == "idle"


@pytest.mark.parametrize("role", ["connector", "acceptor"])
async def test_a_pair_that_failed_is_not_tried_by_the_next_connection(hosts, role):
    two, one = device("a", switch="elsewhere") + device("b"), device()
    join = hosts(two, one) if role == "connector" else hosts(one, two)
    for tries in (2, 1, 1):
        async with join() as (near, _):
            assert (near.transport, epoch_of(near)) == ("rdma", tries)


async def test_where_every_pair_has_failed_a_connection_does_not_wait_and_a_success_clears_that(hosts, monkeypatch):
    join = hosts(device(), device(switch="elsewhere"))
    async with join() as (near, _):
        assert near.grant.reason == "path_failed"
    join.far.config_path.write_text(device())
    join.far.kill()
    join.far.start()
    join.far.fault("sim0", "hang", stage="create_qp")
    monkeypatch.setattr("rdmad.client.core.handshake.MAX_SECONDS_BEFORE_TCP", 3000)
    async with join(timeout=3000) as (near, far):  # If it waited for the device, the test would time out.
        assert near.grant.reason == "path_failed"
        join.far.fault("sim0", "restore")
        await on("rdma", (near, far))
        await until(lambda: not join.near.varlink().call("Open", peer="127.0.0.1")["has_failed_peer"])


async def test_the_one_pair_of_many_that_is_cabled_is_found(hosts):
    rails = [device("a", switch=f"a{end}") + device("b", switch=f"b{end}") + device("c") for end in "12"]
    async with hosts(*rails)() as (near, far):
        await on("rdma", (near, far))
        assert (near.grant.device, far.grant.device) == ("c", "c")


async def test_a_peer_whose_device_fails_once_and_that_has_another_fabric_is_tried_again(hosts):
    join = hosts(device(), device() + device("roce", "rxe"))
    async with join() as ends:
        join.far.fault("sim0", "fail_create", errno="EIO")
        path_of(ends[0]).fail(Refusal(Reason.PATH_FAILED, "cut"))
        await until(lambda: epoch_of(ends[0]) > 2 and path_of(ends[0]))


@pytest.mark.parametrize("role", ["connector", "acceptor"])
async def test_a_port_in_another_partition_does_not_rule_out_its_fabric(hosts, role):
    two, one = device("a", pkeys=[0x8005]) + device("b"), device()
    async with (hosts(two, one) if role == "connector" else hosts(one, two))(fallback=False) as ends:
        assert {end.grant.device for end in ends} == {"b", "sim0"}


PARTITIONED = device(pkeys=[0x7FFF, 0x0002, 0x8003, 0x8002])


async def test_a_partition_is_found_by_its_key_in_the_request_or_the_config(hosts):
    join = hosts("sizing.pkey = 0x8003\n" + PARTITIONED, "sizing.pkey = 3\n" + device(pkeys=[0x7FFF, 3, 2]))
    for options, expected in (({}, [(0x8003, 2), (3, 1)]), ({"pkey": 2}, [(0x8002, 3), (2, 2)])):
        async with join(fallback=False, **options) as ends:
            await exchange(*ends)
            assert [(end.grant.pkey, end.grant.pkey_index) for end in ends] == expected


@pytest.mark.parametrize(
    ("pkey", "reason", "words"), [(None, "other_fabric", "0x7fff and 0x7fff"), (9, "no_partition", "partition 0x0009")]
)
async def test_ends_that_share_no_partition_say_so(hosts, pkey, reason, words):
    async with hosts(PARTITIONED, PARTITIONED)(pkey=pkey) as (near, _):
        assert (near.transport, near.grant.reason) == ("tcp", reason)
        assert words in near.grant.detail


async def test_a_partition_does_not_rule_out_ethernet(hosts):
    async with hosts(*[PARTITIONED + device("roce", "rxe")] * 2)(pkey=9) as (near, _):
        assert (near.grant.device, near.grant.pkey, epoch_of(near)) == ("roce", None, 1)


@pytest.mark.parametrize("needs", [(False, False), (True, False), (False, True)])
async def test_both_ends_send_a_grh_if_either_needs_one(hosts, monkeypatch, needs):
    connects = spy(monkeypatch, QueuePair, "connect")
    async with hosts(*(device(needs_grh=each) for each in needs))(fallback=False):
        assert [path.is_global for _, path in connects] == [any(needs)] * 2


async def test_the_lid_that_irdma_reports_on_roce_is_not_used(hosts, monkeypatch):
    connects = spy(monkeypatch, QueuePair, "connect")
    join = hosts(device(profile="irdma"), device(profile="irdma"))
    assert join.near.get("/v1/devices/sim0")["ports"][0]["lid"] == 1
    async with join(fallback=False) as (near, _):
        assert [(path.is_global, path.remote_lid) for _, path in connects] == [(True, 0)] * 2
        assert (near.grant.lid, near.grant.fabric) == (0, "ethernet")


@pytest.mark.parametrize("seconds", [5, 30, 86_400])
async def test_peer_timeout_bounds_an_idle_wait_and_a_send_that_follows_it(hosts, seconds):
    async with hosts(device(), device())(peer_timeout=seconds) as ends:
        for sock in (inner(end)._driver.tcp.socket for end in ends):
            every, limit_ms = (
                sock.getsockopt(socket.IPPROTO_TCP, each) for each in (socket.TCP_KEEPINTVL, socket.TCP_USER_TIMEOUT)
            )
            assert every < limit_ms / 1000 <= (seconds - every) / 2
    with pytest.raises(ValueError, match="peer_timeout"):
        await rdmad.connect("127.0.0.1", 1, peer_timeout=4)
