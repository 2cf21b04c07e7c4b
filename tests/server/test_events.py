import json

from rdmad.broker.events import MAX_EVENTS_QUEUED
from tests.support.daemon import device, eventually


def test_events_reach_http_and_the_socket(start_daemon):
    daemon = start_daemon(device())
    client, line = daemon.http(), daemon.varlink()
    client.request("GET", "/v1/events")
    stream = client.getresponse()
    line.send("Subscribe", more=True)
    assert line.receive()["parameters"]["event"]["kind"] == "subscribed"
    daemon.open()
    daemon.fault("sim0", "port_down")
    daemon.open(holder="two\nlines")
    daemon.fault("sim0", "port_up")
    lines = (text.removeprefix(b"data: ") for text in stream if text.strip())
    events = [json.loads(next(lines)) for _ in range(4)]
    assert [event["kind"] for event in events] == ["subscribed", "port_down", "fallback", "port_up"]
    assert (events[1]["connections"], events[2]["holder"]) == (1, "two\nlines")
    assert [line.receive()["parameters"]["event"]["kind"] for _ in range(2)] == ["port_down", "port_up"]
    assert r"holder='two\nlines'" in daemon.log


def test_a_listener_that_does_not_read_is_cut_off_while_others_are_served(start_daemon):
    daemon = start_daemon("simulate.device = []")
    slow, worker = daemon.varlink(), daemon.varlink()
    slow.send("Subscribe", {"all": True}, more=True)
    slow.receive()
    for _ in range(3 * MAX_EVENTS_QUEUED):  # One queue of them may be on its way already.
        assert worker.call("Open")["reason"] == "no_device"
    eventually(lambda: daemon.metric("rdmad_event_listeners_cut_off_total") == 1)
    assert daemon.log.count("fallback") <= 60
