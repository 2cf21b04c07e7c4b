"""The daemon with 100,000 connections in its books, on a simulated device."""

import time
from pathlib import Path

from benchmarks.clients import Http, Socket, call, id_in, median_us
from benchmarks.grants import OPEN, ROOMY, socket_us
from benchmarks.harness import Line
from rdmad.protocol.text import split_address
from tests.support.daemon import Daemon


class Loaded:
    def __init__(self, daemon, count):
        self.daemon = daemon
        self.client = Socket(daemon.socket)
        socket_us(self.client)
        self._empty_bytes = self._resident_bytes()
        self.ids = [id_in(reply) for reply in self.client.ask_all([OPEN] * count)]

    def _resident_bytes(self):
        return self.daemon.metric("rdmad_process_resident_memory_bytes")

    def kib_each(self):
        return (self._resident_bytes() - self._empty_bytes) / len(self.ids) / 1024

    def grant_us(self):
        return socket_us(self.client)

    def scrape_us(self):
        http = Http(split_address(self.daemon.address))
        return median_us(lambda: http.ask("GET", "/metrics"), 100)

    def _require_all_back(self):
        assert self.daemon.get("/v1/connections?limit=1&state=active&transport=rdma")["total"] == len(self.ids)

    def flap_seconds(self):
        retries = [call("Retry", id=each) for each in self.ids]
        started = time.perf_counter()
        self.daemon.fault("sim0", "port_down")
        self.daemon.fault("sim0", "port_up")
        self.client.ask_all(retries)
        took = time.perf_counter() - started
        self._require_all_back()
        return took

    def restart_seconds(self):
        """From binding the socket to the last line of the log. Starting Python would flatter the ratio."""
        self.daemon.kill()
        self.daemon.start()
        took = (self.daemon.folder / "log").stat().st_mtime - Path(self.daemon.socket).stat().st_mtime
        self._require_all_back()
        return took


def lines():
    with Daemon(ROOMY) as first, Daemon(ROOMY) as second, Daemon(ROOMY) as third:
        many, some, few = Loaded(first, 100_000), Loaded(second, 10_000), Loaded(third, 100)
        yield Line("A grant with 100,000 open, against 100", "µs", many.grant_us, few.grant_us, 1.2, 1.05)
        yield Line("A scrape with 100,000 open, against 100", "µs", many.scrape_us, few.scrape_us, 1.2, 1.05)
        yield Line("The daemon's memory for each connection", "KiB", many.kib_each, None, 2, 1)
        yield Line("Retrying 100,000 after a flap, against 10,000", "s", many.flap_seconds, some.flap_seconds, 12, 10)
        yield Line("Restarting with 100,000, against 10,000", "s", many.restart_seconds, some.restart_seconds, 12, 10)
