"""What a grant costs, on a simulated device and with the books stored."""

import json
import socket
import tempfile
from functools import partial

from benchmarks import bare
from benchmarks.clients import Http, Socket, call, forked, id_in, median_us
from benchmarks.harness import Line
from rdmad.protocol.text import split_address
from tests.support.daemon import Daemon, device

GRANTS = 500
ROOMY = 'sizing.queue_memory = "64GiB"\npool.limit = "64GiB"\n' + device(max_qp=1_000_000)
OPEN = call("Open", send_wr=64, recv_wr=192, block_size=64)
TOGETHER = 64
OPEN_MANY = call("OpenMany", count=TOGETHER, request={"send_wr": 64, "recv_wr": 192, "block_size": 64})
BODY = b'{"send_wr": 64, "recv_wr": 192, "block_size": 64}'


def socket_us(client, *, close=True):
    replies = []
    took = median_us(lambda: replies.append(client.ask(OPEN)), GRANTS)
    if close:
        client.ask_all([call("Close", id=id_in(reply)) for reply in replies])
    return took


def each_of_many_us(client):
    replies = []
    took = median_us(lambda: replies.append(client.ask(OPEN_MANY)), GRANTS // TOGETHER) / TOGETHER
    grants = [each for reply in replies for each in json.loads(reply[:-1])["parameters"]["items"]]
    assert [each["transport"] for each in grants] == ["rdma"] * (GRANTS // TOGETHER * TOGETHER)
    client.ask_all([call("Close", id=each["id"]) for each in grants])
    return took


def rest_us(client, *, close=True):
    replies = []
    took = median_us(lambda: replies.append(client.ask("POST", "/v1/connections", BODY)), GRANTS)
    for reply in replies * close:
        client.ask("DELETE", f"/v1/connections/{id_in(reply)}")
    return took


def lines():
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as tcp,
        Daemon(ROOMY) as daemon,
    ):
        unix = socket.create_server(f"{folder}/bare", family=socket.AF_UNIX)
        with unix, forked(bare.serve, unix, tcp):
            ours, theirs = Socket(daemon.socket), Socket(f"{folder}/bare")
            echo_us = partial(socket_us, theirs, close=False)
            yield Line("One grant over the socket", "µs", partial(socket_us, ours), echo_us, 2.5, 1.5)
            yield Line(
                f"Each of {TOGETHER} grants asked together", "µs", partial(each_of_many_us, ours), echo_us, 1, 0.5
            )
            ours, theirs = Http(split_address(daemon.address)), Http(tcp.getsockname())
            yield Line("One grant over REST", "µs", lambda: rest_us(ours), lambda: rest_us(theirs, close=False), 2, 1.3)
