"""The thinnest clients that will do, so that what is measured is the server."""

import contextlib
import json
import multiprocessing
import re
import socket
import statistics
import time
from pathlib import Path


@contextlib.contextmanager
def forked(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def median_us(action, count):
    times = []
    for _ in range(count):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e6


def _cpu_seconds(pids):
    return (
        sum(int(each.read_text().split()[0]) for pid in pids for each in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        / 1e9
    )


def cpu_percent(pids, seconds):
    before = _cpu_seconds(pids)
    time.sleep(seconds)
    return (_cpu_seconds(pids) - before) / seconds * 100


def call(method, **parameters):
    return json.dumps({"method": f"io.rdmad.Broker.{method}", "parameters": parameters}).encode() + b"\0"


class Socket:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)

    def ask(self, message):
        self.socket.sendall(message)
        reply = self.socket.recv(1 << 16)
        while reply[-1]:
            reply += self.socket.recv(1 << 16)
        return reply

    def ask_all(self, messages):
        """Pipelined, a hundred at a time. Gives the replies."""
        replies = []
        for start in range(0, len(messages), 100):
            batch, data = messages[start : start + 100], bytearray()
            self.socket.sendall(b"".join(batch))
            missing = len(batch)
            while missing:
                data += (chunk := self.socket.recv(1 << 20))
                missing -= chunk.count(0)
            replies += data.split(b"\0")[:-1]
        return replies


def id_in(reply):
    assert b'"transport":"rdma"' in reply, reply
    return re.search(rb'"id":"([^"]+)"', reply)[1].decode()


class Http:
    def __init__(self, address):
        self.socket = socket.create_connection(address)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def ask(self, method, path, body=b""):
        self.socket.sendall(
            f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        data = self.socket.recv(1 << 16)
        head, _, _ = data.partition(b"\r\n\r\n")
        length = re.search(rb"Content-Length: (\d+)", head)
        while length and len(data) < len(head) + 4 + int(length[1]):
            data += self.socket.recv(1 << 20)
        return data
