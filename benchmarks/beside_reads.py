"""An `Open` beside 1,000 HTTP sockets that keep asking for a searched list of 3,000 holders."""

import contextlib
import multiprocessing
import selectors
import socket
import statistics
import time

from benchmarks.clients import Socket, call, id_in
from benchmarks.grants import OPEN, ROOMY
from benchmarks.harness import Line
from tests.support.daemon import Daemon

SOCKETS, HOLDERS, OPENS = 1000, 3000, 300
PAUSE_SECONDS = 0.005  # So that the grants sample the flood's whole cycle, and do not crowd it out.
REQUEST = b"GET /v1/holders?search=holder&order=rank HTTP/1.1\r\nHost: localhost\r\n\r\n"


def _flood(address, has_begun):
    selector = selectors.DefaultSelector()
    for client in [socket.create_connection(address) for _ in range(SOCKETS)]:
        selector.register(client, selectors.EVENT_READ)
        client.sendall(REQUEST)
    has_begun.set()
    while True:
        for key, _ in selector.select():
            if key.fileobj.recv(1 << 20).endswith(b"null}"):
                key.fileobj.sendall(REQUEST)


@contextlib.contextmanager
def _flooded(daemon):
    has_begun = multiprocessing.Event()
    flood = multiprocessing.Process(target=_flood, args=(daemon.host_and_port, has_begun))
    flood.start()
    try:
        assert has_begun.wait(60)
        yield
        assert flood.is_alive()
    finally:
        flood.kill()
        flood.join()


def _opens_us(client):
    times = []
    for _ in range(OPENS):
        time.sleep(PAUSE_SECONDS)
        started = time.perf_counter()
        reply = client.ask(OPEN)
        times.append((time.perf_counter() - started) * 1e6)
        client.ask(call("Close", id=id_in(reply)))
    return times


def lines():
    with Daemon(ROOMY) as daemon:
        for number in range(HOLDERS):
            daemon.open(holder=f"holder{number}", device="absent", ttl_seconds=3600)
        client = Socket(daemon.socket)
        for name, summary in (
            ("mean", statistics.mean),
            ("99th percentile", lambda times: statistics.quantiles(times, n=100)[-1]),
        ):

            def quiet(summary=summary):
                daemon.get("/healthz")  # What the last flood left has been dealt with.
                return summary(_opens_us(client))

            def beside_flood(summary=summary):
                with _flooded(daemon):
                    return summary(_opens_us(client))

            yield Line(f"An Open beside a flood of HTTP reads, {name} (simulated)", "us", beside_flood, quiet, 10, 3)
