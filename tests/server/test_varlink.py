import fcntl
import os
from pathlib import Path

import pytest

from rdmad.host import linux
from tests.support.daemon import Daemon, device, eventually, hold

F_GET_SEALS = 1034


@pytest.fixture(scope="module")
def daemon():
    with Daemon('pool.reserve = "4MiB"') as daemon:
        yield daemon


def test_a_grant_from_open_to_close(daemon):
    line = daemon.varlink()
    offer = line.call("Open", send_wr=32, recv_wr=96, will_confirm=True, device=None)
    assert (offer["holder"], offer["state"]) == (f"pid:{os.getpid()}", "offered")
    assert line.call("Refuse", id=offer["id"], errno="ENOMEM")["send_wr"] == 16
    assert line.call("Confirm", id=offer["id"]) == daemon.show(offer)
    assert line.call("Close", id=offer["id"]) == {}
    assert line.ask("Close", id=offer["id"])["error"] == "io.rdmad.Broker.NotFound"


def test_a_slab_is_a_sealed_memfd_and_the_reserve_is_refilled(daemon):
    line = daemon.varlink()
    grant = line.call("Open")
    line.call("FetchSlab", id=grant["extents"][0]["slab"])
    (descriptor,) = line.descriptors
    status = os.fstat(descriptor)
    assert status.st_size == status.st_blocks * 512 == 2 << 20
    assert fcntl.fcntl(descriptor, F_GET_SEALS) & linux.F_SEAL_SHRINK
    eventually(lambda: daemon.get("/v1/pool")["reserve_bytes"] == 4 << 20)
    kept = [each for each in Path(f"/proc/{daemon.process.pid}/fd").iterdir() if "memfd" in str(each.resolve())]
    assert len(kept) == 2
    assert status.st_ino not in [each.stat().st_ino for each in kept]
    line.call("FetchSlab", id=grant["extents"][0]["slab"])
    assert os.fstat(line.descriptors[1]).st_blocks == 0
    line.call("Close", id=grant["id"])


def test_a_holder_is_a_process_and_its_exit_frees_everything(daemon):
    with hold(daemon, 1000) as holder:
        connection_id, slab = holder.stdout.readline().split()
        assert daemon.get(f"/v1/holders/pid:{holder.pid}")["connections"] == 1000
        line = daemon.varlink()
        for method in ("Close", "Confirm", "Refuse", "Retry"):
            assert line.ask(method, id=connection_id)["error"] == "io.rdmad.Broker.Forbidden"
        assert line.ask("FetchSlab", id=slab)["error"] == "io.rdmad.Broker.NotFound"
        assert daemon.request("DELETE", f"/v1/connections/{connection_id}").status == 403
        holder.kill()
    eventually(daemon.is_empty)


def test_calls_are_answered_in_order_and_bad_ones_cost_nothing(daemon):
    line = daemon.varlink()
    line.socket.sendall(b'nonsense\0[]\0{"method": "io.rdmad.Broker.GetStatus", "oneway": true}\0')
    for method, parameters in (
        ("Open", {"holder": "x"}),
        ("Fly", {}),
        ("a.b.C", {}),
        ("Subscribe", {}),
        ("GetStatus", {}),
    ):
        line.send(method, parameters)
    replies = [line.receive() for _ in range(7)]
    assert [reply.get("error", "").rpartition(".")[2] for reply in replies] == [
        *["InvalidParameter"] * 3,
        *("MethodNotFound", "InterfaceNotFound", "ExpectedMore", ""),
    ]
    assert replies[2]["parameters"]["parameter"] == "holder"


def test_the_interface_describes_itself(daemon):
    line = daemon.varlink()
    assert "io.rdmad.Broker" in line.call("org.varlink.service.GetInfo")["interfaces"]
    text = line.call("org.varlink.service.GetInterfaceDescription", interface="io.rdmad.Broker")["description"]
    assert "method Open(" in text
    assert ") -> (connection: Grant)" in text


def test_grants_that_are_asked_together_each_walk_the_ladder_and_outlive_a_kill(start_daemon):
    daemon = start_daemon(device(max_qp=8))
    items = daemon.varlink().call("OpenMany", count=12, request={"block_size": 64, "pooled": None})["items"]
    transports = [each["transport"] for each in items]
    assert transports == sorted(transports)
    assert 0 < transports.count("rdma") <= 8
    assert len({(each["slab"], each["offset"]) for item in items for each in item["extents"]}) == transports.count(
        "rdma"
    )
    daemon.kill()
    daemon.start()
    assert daemon.get("/v1/connections")["items"] == items


@pytest.mark.parametrize(
    ("wanted", "error"),
    [
        ({"count": 12, "request": {"fallback": False}}, "Refused"),
        ({"count": 65}, "InvalidParameter"),
        ({"count": 64, "request": {"send_wr": 512, "recv_wr": 513}}, "InvalidParameter"),
        ({"count": 2, "request": {"will_confirm": True}}, "InvalidParameter"),
    ],
)
def test_grants_that_cannot_all_be_given_leave_nothing(start_daemon, wanted, error):
    daemon = start_daemon(device(max_qp=8))
    assert (line := daemon.varlink()).ask("OpenMany", **wanted)["error"].endswith(f".{error}")
    assert line.call("ListConnections")["items"] == []
    assert daemon.get("/v1/pool")["used_bytes"] == 0
