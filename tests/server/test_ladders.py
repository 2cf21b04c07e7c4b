"""Sizing, as REST shows it."""

import os

import pytest

from tests.support.daemon import Daemon, device, rungs

PROFILES = ["mlx5", "mlx4", "irdma", "mana", "efa", "rxe", "pvrdma", "rdmavt"]


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon("".join(device(name, name) for name in PROFILES)) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    yield shared_daemon
    for connection in shared_daemon.get("/v1/connections")["items"]:
        shared_daemon.close(connection)
    for name in PROFILES:
        shared_daemon.fault(name, "restore")
    assert shared_daemon.is_empty()


@pytest.mark.parametrize(
    "ladder",
    [
        [(16, 48)],
        [(16, 2048)],
        [(2, 2048)],
        [(31, 96)],
        [(32, 95)],
        [(32, 96), (16, 48)],
        [(256, 768), (128, 384), (64, 192), (32, 96), (16, 48)],
        [(depth, depth) for depth in (2048, 1024, 512, 256, 128, 64)],
        [(100, 300), (50, 150), (25, 75)],
    ],
    ids=lambda ladder: "{}/{}".format(*ladder[0]),
)
def test_the_ladder_is_the_kernels(daemon, ladder):
    daemon.fault("mlx5", "fail_create", errno="ENOMEM", count=100)
    connection = daemon.open(device="mlx5", send_wr=ladder[0][0], recv_wr=ladder[0][1])
    assert rungs(connection) == [(*rung, "no_memory") for rung in ladder]
    assert (connection["transport"], connection["reason"]) == ("tcp", "no_memory")
    assert "met no limit that rdmad can see" in connection["detail"]
    assert daemon.get("/v1/pool")["slabs"] == daemon.get("/v1/devices/mlx5")["queue_bytes"] == 0


def test_a_rung_that_fits_is_granted(daemon):
    daemon.fault("mlx5", "fail_create", count=2)
    connection = daemon.open(device="mlx5", send_wr=256, recv_wr=768)
    assert rungs(connection) == [(256, 768, "no_memory"), (128, 384, "no_memory"), (64, 192, None)]
    assert (connection["send_wr"], connection["recv_wr"], connection["reason"]) == (64, 192, None)
    assert daemon.get("/v1/pool")["used_bytes"] == 256 * 4096


def test_a_holder_walks_the_ladder_by_refusing(daemon):
    offer = daemon.open(device="rxe", will_confirm=True)
    smaller = daemon.act(offer, "refuse", errno="ENOMEM")
    assert (smaller["id"], smaller["state"], smaller["send_wr"]) == (offer["id"], "offered", 32)
    too_small = daemon.request("POST", f"/v1/connections/{offer['id']}/confirm", {"send_wr": 31})
    assert (too_small.status, too_small.body["field"]) == (422, "send_wr")
    active = daemon.act(offer, "confirm", send_wr=63, recv_wr=127, inline=64)
    assert (active["state"], rungs(active)) == ("active", [(64, 192, "no_memory"), (32, 96, None)])


@pytest.mark.parametrize(
    ("errno", "reason"), [("EAGAIN", "cgroup_limit"), ("EMFILE", "fd_limit"), ("EIO", "device_error")]
)
def test_other_errnos_end_the_ladder_at_once(daemon, errno, reason):
    daemon.fault("mlx5", "fail_create", errno=errno, count=100)
    connection = daemon.open(device="mlx5")
    assert (rungs(connection), connection["reason"]) == ([(64, 192, reason)], reason)
    assert errno in connection["detail"]
    assert daemon.metric("rdmad_sizing_steps_total", device="mlx5", reason=reason) == 1


def test_enomem_on_open_names_the_stage_and_tries_another_device_without_halving(daemon):
    offer = daemon.open(will_confirm=True)
    second = daemon.act(offer, "refuse", errno="ENOMEM", stage="open")
    assert rungs(second) == [(64, 192, "device_error"), (64, 192, None)]
    assert second["device"] != offer["device"]
    assert "open failed with ENOMEM" in second["detail"]


def test_the_reason_is_the_last_refusal_on_the_first_device(daemon):
    for name in PROFILES:
        daemon.fault(name, "fail_create", errno="ENOMEM" if name == "irdma" else "EAGAIN", count=100)
    connection = daemon.open()
    assert [each["device"] for each in connection["attempts"]] == ["irdma"] * 3 + sorted(
        set(PROFILES) - {"irdma", "efa"}
    )
    assert connection["reason"] == "no_memory"


def test_all_or_nothing_without_fallback_is_a_conflict(daemon):
    daemon.fault("mlx5", "fail_create")
    request = {"device": "mlx5", "min_send_wr": 64, "min_recv_wr": 192, "fallback": False}
    status, problem, headers = daemon.request("POST", "/v1/connections", request)
    assert (status, headers["Content-Type"]) == (409, "application/problem+json")
    assert (problem["reason"], rungs(problem)) == ("no_memory", [(64, 192, "no_memory")])
    assert daemon.get("/v1/connections")["total"] == 0


@pytest.mark.parametrize(
    ("profile", "limit"),
    [("mlx5", 828), ("mlx4", 912), ("irdma", 101), ("rxe", 512), ("mana", 0), ("pvrdma", 0), ("rdmavt", 0)],
)
def test_inline_is_lowered_to_the_real_limit_and_depths_stay(daemon, profile, limit):
    assert daemon.get(f"/v1/devices/{profile}")["max_inline"] == limit
    for asked in (16, 220, 256, 2000):
        connection = daemon.open(device=profile, inline=asked)
        assert (connection["inline"], rungs(connection)) == (min(asked, limit), [(64, 192, None)])
    assert f"{limit} inline bytes of the 2000 asked" in connection["detail"]
    needy = daemon.open(device=profile, inline=2000, min_inline=limit + 1)
    assert rungs(needy) == [(64, 192, "inline_unsupported")]


def test_a_device_without_rc_says_why_it_gets_no_grants(daemon):
    connection = daemon.open(device="efa")
    assert connection["reason"] == "no_device"
    assert "no reliable connected" in connection["detail"]


def test_inline_gives_way_before_depth(daemon):
    deep = {"device": "mlx5", "recv_wr": 8192, "block_size": 64}
    connection = daemon.open(send_wr=8192, **deep)
    assert (rungs(connection), connection["inline"]) == ([(8192, 8192, None)], 0)
    assert rungs(daemon.open(send_wr=8192, min_inline=64, **deep)) == [(8192, 8192, "device_limit"), (4096, 4096, None)]
    offer = daemon.open(device="mlx5", will_confirm=True, min_inline=8)
    again = daemon.act(offer, "refuse", errno="EINVAL")
    assert (again["inline"], rungs(again)) == (8, [(64, 192, None)])
    assert daemon.act(offer, "refuse", errno="EINVAL")["reason"] == "device_error"


def test_less_inline_written_back_is_trusted(daemon):
    assert daemon.act(daemon.open(device="mlx4", will_confirm=True), "confirm", inline=0)["inline"] == 0


def test_fragmented_memory_costs_only_unpooled_rings(daemon):
    daemon.fault("mlx5", "fragment", max_order=3)
    request = {"device": "mlx5", "send_wr": 256, "recv_wr": 1024}
    assert [rungs(daemon.open(**request)) for _ in range(20)] == [[(256, 1024, None)]] * 20
    assert rungs(daemon.open(pooled=False, block_size=64, **request)) == [(256, 1024, "no_memory"), (128, 512, None)]
    assert daemon.open(pooled=False, **request)["reason"] == "no_memory"


@pytest.mark.parametrize(
    "limit",
    [
        device(memlock="3MiB"),
        'pool.limit = "3MiB"\n' + device(),
        f'[[quota]]\nuser = {os.getuid()}\nbytes = "3MiB"\n' + device(),
    ],
    ids=["memlock", "pool", "quota"],
)
def test_explain_knows_that_a_spare_slab_would_be_freed_and_frees_none(start_daemon, limit):
    daemon = start_daemon(limit)
    socket = daemon.varlink()
    first = socket.call("Open", block_size=64)
    socket.call("FetchSlab", id=first["extents"][0]["slab"])
    socket.call("Close", id=first["id"])
    before = daemon.get("/v1/pool")
    explained = socket.call("Explain")
    assert before["slabs"] == daemon.get("/v1/pool")["slabs"] == 1
    assert rungs(explained) == rungs(socket.call("Open")) == [(64, 192, None)]
