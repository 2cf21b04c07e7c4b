import asyncio
import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmad
from rdmad.broker.mads.exchange import MAX_OUTSTANDING
from tests.support.daemon import BIN, device, eventually
from tests.support.mads import RestQueue, mad
from tests.support.pairs import until


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(device(foreign_mad_classes=[3]) + device("roce", "rxe"))


def flood(daemon, count, source_lid=7, mgmt_class=9):
    daemon.fault("sim0", "mad_flood", mgmt_class=mgmt_class, count=count, source_lid=source_lid)


def test_a_full_queue_drops_and_counts_but_takes_timeouts_and_answers(daemon):
    queue = RestQueue(daemon, device="sim0", mgmt_class=9, max_messages=100)
    flood(daemon, 1000)
    assert [queue.state()[key] for key in ("queued", "dropped", "high_water")] == [100, 900, 100]
    queue.send(mad(transaction=41), lid=256, timeout_ms=20)
    eventually(lambda: queue.state()["timeouts"])
    queue.send(mad(transaction=42), lid=255)
    flood(daemon, 50)
    *traps, timeout, answer = queue.receive()
    assert [each["mad"] for each in traps] == [mad(method=5, transaction=number) for number in range(100)]
    assert (timeout["status"], timeout["lid"], timeout["mad"]) == ("timed_out", 256, mad(transaction=41)[:24])
    assert (answer["status"], answer["mad"]) == ("received", mad(method=0x81, transaction=42))
    queue.close()
    assert [daemon.metric(f"rdmad_mad_{name}_total", device="sim0") for name in ("dropped", "timeouts")] == [950, 1]


def test_a_million_unread_arrivals_stay_within_the_bound_while_grants_go_on(daemon):
    queue = RestQueue(daemon, device="sim0", mgmt_class=9)
    before = daemon.metric("rdmad_process_resident_memory_bytes")
    with ThreadPoolExecutor(1) as thread:
        flooding = thread.submit(flood, daemon, 1_000_000)
        eventually(lambda: queue.state()["received"])
        assert daemon.open()["transport"] == "rdma"
        assert queue.state()["received"] < 1_000_000
        flooding.result()
    state = queue.state()
    assert state["queued"] > 90_000
    assert state["queued"] + state["dropped"] == 1_000_000
    assert daemon.metric("rdmad_process_resident_memory_bytes") - before < 1.5 * (32 << 20)


def test_a_slow_reader_stays_flat_and_harms_no_other_queue(daemon):
    slow = RestQueue(daemon, device="sim0", mgmt_class=9, max_messages=200)
    quick, other = RestQueue(daemon, device="sim0", mgmt_class=9), RestQueue(daemon, device="sim0", mgmt_class=10)
    for _ in range(10):
        flood(daemon, 100)
        assert (len(slow.receive(max=10)), len(quick.receive())) == (10, 100)
    assert (slow.state()["high_water"], quick.state()["dropped"], other.state()["received"]) == (200, 0, 0)


def test_a_quiet_source_survives_a_storm_whose_source_is_named_once_in_the_log(daemon):
    queue = RestQueue(daemon, device="sim0", mgmt_class=1, max_messages=100)
    for _ in range(5):
        flood(daemon, 2000, 131, mgmt_class=1)
        flood(daemon, 1, 5, mgmt_class=1)
    assert queue.state()["noisiest"][0] == {"lid": 131, "gid": None, "arrivals": 10_000, "dropped": 9905}
    assert [each["lid"] for each in queue.receive()].count(5) == 5
    assert daemon.log.count("LID 131") == 1
    assert "LID 131" in daemon.ctl("mad", "list").stdout


def test_an_answer_goes_only_to_who_asked_whatever_the_transaction_ids(daemon):
    queues = [RestQueue(daemon, device="sim0", mgmt_class=9) for _ in range(3)]
    queues[0].send(mad(transaction=1), lid=300, timeout_ms=200)
    queues[1].send(mad(transaction=1), lid=2)
    heard = [[(each["status"], each["lid"]) for each in queue.receive(wait_seconds=5)] for queue in queues[:2]]
    assert (heard, queues[2].receive()) == ([[("timed_out", 300)], [("received", 2)]], [])


def test_unread_timeouts_count_against_the_cap_on_sends(daemon):
    line = daemon.varlink()
    queue = line.call("OpenMadQueue", mgmt_class=9)["subscription"]["id"]
    sending = {"id": queue, "mad": base64.b64encode(mad()).decode(), "lid": 999, "timeout_ms": 1}
    for _ in range(MAX_OUTSTANDING):
        line.call("SendMad", **sending)
    assert line.ask("SendMad", **sending)["error"] == "io.rdmad.Broker.Unavailable"
    line.call("ReceiveMads", id=queue, max=1)
    line.call("SendMad", **sending)


def test_each_error_says_just_what_is_wrong(daemon):
    path = RestQueue(daemon, device="sim0", mgmt_class=9).path
    for route, body, status, words in [
        (f"{path}/send", {"mad": "AAAA", "lid": 1}, 422, "too short"),
        (f"{path}/send", {"mad": "not base64!", "lid": 1}, 422, "mad: it is not base64"),
        (f"{path}/send", {"mad": base64.b64encode(mad(4)).decode(), "lid": 1}, 422, "its class is 0x04"),
        ("/v1/mad/subscriptions", {"device": "sim0", "mgmt_class": 3}, 409, "another program owns"),
        (
            "/v1/mad/subscriptions",
            {"device": "roce", "mgmt_class": 0x81},
            422,
            "(RoCE), which has no subnet management",
        ),
        ("/v1/mad/subscriptions", {"device": "absent", "mgmt_class": 9}, 404, "no device absent"),
    ]:
        response = daemon.request("POST", route, body)
        assert (response.status, words in response.body["detail"]) == (status, True), response.body
    assert daemon.get("/v1/mad/subscriptions")["total"] == 1
    RestQueue(daemon, device="sim0", mgmt_class=3, methods=[])


def test_subscriptions_end_with_their_holder(daemon):
    RestQueue(daemon, device="sim0", mgmt_class=9, ttl_seconds=0.2)
    code = "import asyncio, rdmad; asyncio.run(rdmad.subscribe_mads('sim0', 9))"
    subprocess.run([sys.executable, "-c", code], check=True)
    eventually(lambda: daemon.get("/v1/mad/subscriptions")["total"] == daemon.get("/v1/holders")["total"] == 0)


def test_a_removed_device_leaves_what_is_queued_readable(daemon):
    queue = RestQueue(daemon, device="sim0", mgmt_class=9)
    flood(daemon, 3)
    daemon.fault("sim0", "remove")
    assert (queue.state()["state"], len(queue.receive())) == ("device_removed", 3)
    queue.close()


async def test_the_library_loses_nothing_to_a_cancelled_receive(daemon):
    async with await rdmad.subscribe_mads("sim0", 9) as subscription:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(subscription.receive(), 0.05)
        await subscription.send(mad(), 999, timeout_ms=1)
        await until(lambda: daemon.get(f"/v1/mad/subscriptions/{subscription.id}")["timeouts"])
        assert (await subscription.receive()).status == "timed_out"
        assert (await subscription.state()).timeouts == 1
    assert [each async for each in subscription] == []


def test_rdmactl_watches_and_queries(daemon):
    assert daemon.ctl("mad", "query", 12).stdout == "LID 12: simulated node 12\n"
    with subprocess.Popen(
        [BIN / "rdmactl", "mad", "watch", "0x09", "--count", "2", "--json"], stdout=subprocess.PIPE
    ) as watch:
        eventually(lambda: daemon.get("/v1/mad/subscriptions")["total"])
        daemon.ctl("sim", "mad-flood", "sim0", "0x09", "--count", 2, "--source-lid", 4)
        assert [json.loads(line)["lid"] for line in watch.stdout] == [4, 4]


@pytest.mark.parametrize(
    ("config", "request_fields", "status"),
    [("", {}, "timed_out"), ("", {"pkey": 2}, "received"), ("sizing.pkey = 0x8002\n", {}, "received")],
)
def test_a_mad_is_sent_in_the_partition_of_the_request_or_the_config(start_daemon, config, request_fields, status):
    daemon = start_daemon(config + device(pkeys=[0x7FFF, 0x8002]))
    queue = RestQueue(daemon, mgmt_class=9, **request_fields)
    queue.send(mad(), lid=5, timeout_ms=20)
    assert [each["status"] for each in queue.receive(wait_seconds=8)] == [status]
    refused = daemon.request("POST", "/v1/mad/subscriptions", {"mgmt_class": 9, "pkey": 3})
    assert (refused.status, refused.body["detail"]) == (409, "sim0 port 1 is not in partition 0x0003")
