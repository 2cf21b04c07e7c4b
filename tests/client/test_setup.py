"""From `connect` to a path: the ladder in the holder, fallback, and what an open connection costs."""

import asyncio
import errno
import os
import signal
import subprocess
import sys

import pytest
import uvloop

import rdmad
from rdmad.client.aio import driver, log
from rdmad.client.core import core, frames, wire
from rdmad.client.grants import holdings
from rdmad.client.grants.keeper import GrantKeeper
from rdmad.client.rdma.path import RdmaPath
from rdmad.verbs.simulated.context import Context
from rdmad.verbs.simulated.queue_pair import QueuePair
from tests.support.daemon import device
from tests.support.pairs import exchange, on, pair, path_of, spy, until


def fail_first(monkeypatch, owner, name, error_number, count):
    real, left = getattr(owner, name), [count]

    def failing(*arguments):
        left[0] -= 1
        if left[0] >= 0:
            raise OSError(error_number, os.strerror(error_number))
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)


async def test_no_daemon_means_tcp_with_one_warning(caplog, monkeypatch):
    monkeypatch.setattr(log, "_warned", set())
    async with pair() as (near, far), pair():
        await exchange(near, far)
        assert [(end.transport, end.grant.reason) for end in (near, far)] == [("tcp", "no_daemon")] * 2
    assert ["no_daemon" in record.message for record in caplog.records] == [True]


async def test_a_daemon_that_hangs_means_tcp(start_daemon):
    start_daemon().process.send_signal(signal.SIGSTOP)
    async with pair(timeout=2) as (near, far):
        await exchange(near, far)
        assert near.grant.reason == "no_daemon"


async def test_one_side_without_rdma_puts_both_on_tcp_and_frees_the_others_blocks(start_daemon):
    daemon = start_daemon()
    for lacking, other in (("connector", 1), ("acceptor", 0)):
        async with pair(**{lacking: {"device": "absent"}}) as ends:
            await exchange(*ends)
            assert (ends[1 - other].grant.reason, ends[other].grant.reason) == ("no_device", "peer_declined")
            assert daemon.get("/v1/pool")["used_bytes"] == 0


@pytest.mark.parametrize("strict", ["connector", "acceptor"])
async def test_without_fallback_there_is_no_connection(start_daemon, strict):
    daemon = start_daemon(device())
    daemon.fault("sim0", "fail_create", count=100)
    with pytest.raises(rdmad.Refused) as raised:
        async with pair(**{strict: {"fallback": False}}):
            pass
    assert (raised.value.reason, [each.send_wr for each in raised.value.attempts]) == ("no_memory", [64, 32, 16])
    await until(daemon.is_empty)


@pytest.mark.parametrize("call", ["create_qp", "create_cq", "register"])
async def test_enomem_in_the_holder_walks_the_ladder(start_daemon, monkeypatch, call):
    daemon = start_daemon(device())
    fail_first(monkeypatch, Context, call, errno.ENOMEM, 1)
    async with pair() as ends:
        await exchange(*ends)
        assert sorted(end.grant.send_wr for end in ends) == [32, 64]
        assert daemon.get("/v1/pool")["used_bytes"] == (128 + 256) * 4096
    assert daemon.is_empty()


@pytest.mark.parametrize(("error_number", "reason"), [(errno.EMFILE, "fd_limit"), (errno.EAGAIN, "cgroup_limit")])
async def test_exhaustion_in_the_holder_is_not_retried(start_daemon, monkeypatch, error_number, reason):
    daemon = start_daemon(device())
    fail_first(monkeypatch, Context, "register", error_number, 2)
    async with pair() as (near, far):
        await exchange(near, far)
        assert [attempt.refused for attempt in near.grant.attempts] == [reason]
        assert daemon.get("/healthz")


@pytest.mark.parametrize("profile", ["mlx5", "mlx4", "irdma", "mana", "rxe", "pvrdma", "rdmavt"])
async def test_the_granted_inline_size_is_one_that_the_device_honours(start_daemon, monkeypatch, profile):
    start_daemon(device(profile=profile))
    inlined, post = [0], QueuePair.post_sends
    monkeypatch.setattr(QueuePair, "post_sends", lambda *given: (given[-1] and inlined.append(given[3]), post(*given)))
    async with pair(inline=1024) as (near, far):
        path = path_of(near)
        for size in range(max(0, near.grant.inline - 40), near.grant.inline + 2):
            await exchange(near, far, bytes(size))
        assert path_of(near) is path is not None
        assert max(inlined) == near.grant.inline


async def test_other_pairs_of_ports_are_tried_when_the_path_fails(start_daemon, monkeypatch):
    daemon = start_daemon(device("a") + device("b"))
    lid_of_b = daemon.get("/v1/devices/b")["ports"][0]["lid"]
    connect = QueuePair.connect
    monkeypatch.setattr(
        QueuePair,
        "connect",
        lambda qp, path: connect(qp, path._replace(remote_psn=path.remote_psn ^ (path.remote_lid != lid_of_b))),
    )
    async with pair() as ends:
        await exchange(*ends)
        assert [end.grant.device for end in ends] == ["b", "b"]


async def test_a_path_that_swallows_packets_ends_on_tcp_within_the_deadline(start_daemon, monkeypatch):
    start_daemon(device())
    monkeypatch.setattr(RdmaPath, "post_sends", lambda path, sends: None)
    async with pair(timeout=12) as ends:
        await exchange(*ends)
        assert [end.grant.reason for end in ends] == ["path_failed"] * 2


async def test_traffic_calls_neither_pool_nor_daemon_and_works_out_no_address(start_daemon):
    daemon = start_daemon("sizing.spare_qps = 0")  # Their timer would be taken for a part of the traffic.
    async with pair() as (near, far):
        called = set()
        daemon.process.send_signal(signal.SIGSTOP)
        sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
        try:
            for size in (0, 100, 3 << 20):
                await exchange(near, far, bytes(size))
        finally:
            sys.setprofile(None)
            daemon.process.send_signal(signal.SIGCONT)
    ours = [code for code in called if "/rdmad/" in code.co_filename and "/verbs/simulated/" not in code.co_filename]
    modules = {code.co_filename.rpartition("/rdmad/")[2].removeprefix("client/").removesuffix(".py") for code in ours}
    assert {"aio/connection", "core/stream", "rdma/path"} <= modules
    assert modules <= {
        *(f"aio/{name}" for name in ("connection", "driver", "tcp")),
        *(
            f"core/{name}"
            for name in ("core", "frames", "handshake", "negotiation", "outbox", "segments", "send_queue")
        ),
        *("core/stream", "core/wire", "rdma/path", "rdma/poller", "runtime/forks", "waiting"),
        "grants/spare_qps",  # Its timer from the setup may fire meanwhile.
    }
    assert not {name for code in ours for name in code.co_names} & {"address", "lkey", "extents", "spans"}


async def test_an_idle_connection_never_wakes_the_loop(start_daemon, monkeypatch):
    start_daemon()
    async with pair() as ends:
        await exchange(*ends)
        await asyncio.sleep(2 * core.ACKNOWLEDGE_SECONDS)
        selector, wakes = asyncio.get_running_loop()._selector, []
        select = selector.select
        monkeypatch.setattr(selector, "select", lambda timeout: wakes.append(timeout) or select(timeout))
        await asyncio.sleep(1)
        assert len(wakes) <= 3


async def test_closing_and_opening_again_reuses_the_slab_and_then_gives_it_back(start_daemon):
    daemon = start_daemon("sizing.spare_qps = 0\n" + device())
    for _ in range(5):
        async with pair() as ends:
            await exchange(*ends)
    assert daemon.get("/v1/pool")["slabs_made"] == 1
    await until(lambda: not holdings.by_daemon[daemon.socket,].slabs)
    assert daemon.get("/v1/pool")["slabs"] == 0


def test_one_loop_after_another_and_uvloop(start_daemon):
    daemon = start_daemon()
    left_open = []

    async def talk():
        async with pair() as ends:
            await exchange(*ends, bytes(1 << 20))
            assert ends[0].transport == "rdma"
        async with await rdmad.listen("127.0.0.1", 0) as listener:
            left_open.extend([await rdmad.connect("127.0.0.1", listener.port), await listener.accept()])

    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    asyncio.run(talk())
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208
    uvloop.run(talk())
    assert daemon.is_empty()


def test_importing_the_library_loads_nothing_of_the_daemons():
    code = "import rdmad, sys; print({'aiohttp', 'pyroute2', 'cffi', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_a_bad_argument_names_the_field():
    with pytest.raises(ValueError, match="sendwr: unknown field"):
        await rdmad.connect("127.0.0.1", 1, sendwr=4)
    with pytest.raises(rdmad.Error, match="block_size: should be a power of two"):
        await rdmad.listen("127.0.0.1", 0, block_size=1000)


async def test_users_can_have_a_private_daemon():
    async with rdmad.testing.simulated_daemon(device()) as daemon:
        daemon.fault("sim0", "fail_create", errno="EAGAIN", count=2)
        with pytest.raises(rdmad.Error, match="no simulated device sim7"):
            daemon.fault("sim7", "remove")
        async with pair() as (near, _):
            assert near.grant.reason == "cgroup_limit"


async def test_a_peer_that_names_no_frame_size_gets_the_usual_one(monkeypatch):
    dump = wire.Hello.model_dump_json
    monkeypatch.setattr(wire.Hello, "model_dump_json", lambda hello: dump(hello, exclude={"max_frame_data_bytes"}))
    monkeypatch.setitem(frames._LIMITS_AFTER_HELLO, wire.Frame.SEGMENT, wire.SEGMENT.size + (256 << 10))
    async with pair() as ends:
        await exchange(*ends, bytes(3 << 20))


async def test_a_fault_can_be_awaited_until_the_library_has_acted_on_it():
    async with rdmad.testing.simulated_daemon(device("a") + device("b")) as daemon, pair() as ends:
        for name, kind, devices in (("a", "port_down", {"b"}), ("b", "remove", {None}), ("a", "port_up", {"a"})):
            await daemon.afault(name, kind)
            assert {end.grant.device for end in ends} == devices
        with pytest.raises(rdmad.Error, match="afault"):
            daemon.fault("a", "port_down", wait=True)


async def test_without_waiting_it_starts_on_tcp_and_moves_up_with_no_warning(start_daemon, caplog):
    daemon = start_daemon(device())
    daemon.fault("sim0", "hang", stage="create_qp")
    async with pair(connector={"wait_for_rdma": False}, timeout=3000) as ends:
        assert [(end.transport, end.grant.reason) for end in ends] == [("tcp", "busy")] * 2
        await exchange(*ends)
        daemon.fault("sim0", "restore")
        await on("rdma", ends)
        await exchange(*ends)
    assert not caplog.records


async def test_without_waiting_a_fallback_is_still_told(start_daemon, monkeypatch):
    start_daemon(device())
    warnings = spy(monkeypatch, driver, "warn_once")
    async with pair(connector={"wait_for_rdma": False, "device": "absent"}):
        await until(lambda: {reason for _, reason, _ in warnings} == {"no_device", "peer_declined"})


async def test_not_waiting_needs_tcp_at_both_ends(start_daemon):
    start_daemon(device())
    async with pair(connector={"wait_for_rdma": False}, acceptor={"fallback": False}) as ends:
        assert [end.transport for end in ends] == ["rdma"] * 2
    with pytest.raises(ValueError, match="fallback=False"):
        await rdmad.connect("127.0.0.1", 1, wait_for_rdma=False, fallback=False)


async def test_closing_in_the_middle_of_a_setup_says_nothing_bad_of_the_path_or_the_device(start_daemon, monkeypatch):
    daemon = start_daemon(device())
    reports = spy(monkeypatch, GrantKeeper, "report")
    for number in range(150):
        async with pair(connector={"wait_for_rdma": False}) as (near, _):
            await near.send(b"brief")
            await asyncio.sleep(number % 60 / 1000)
    assert not reports
    assert daemon.get("/v1/status")["fallbacks"].keys() <= {"peer_declined"}
