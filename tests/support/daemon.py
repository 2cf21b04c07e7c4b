"""A daemon process, and plain clients for its two fronts."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support import forked

BIN = Path(sys.executable).parent
PATIENCE_SECONDS = 90


def eventually(check, seconds=PATIENCE_SECONDS):
    give_up_at = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < give_up_at, "it never came true"
        time.sleep(0.01)
    return result


def environment(code=None, **more):
    """For a process that imports rdmad from `code`, or else from this checkout."""
    return os.environ | ({"PYTHONPATH": str(code)} if code else {}) | more


def device(name="sim0", profile="mlx5", **settings):
    """One [[simulate.device]] table."""
    lines = [f"{key} = {json.dumps(value)}" for key, value in {"name": name, "profile": profile, **settings}.items()]
    return "\n".join(["[[simulate.device]]", *lines, ""])


class Response(NamedTuple):
    status: int
    body: object
    headers: object


class Varlink:
    def __init__(self, path):
        """Or a socket that is connected already."""
        self.socket = path if isinstance(path, socket.socket) else socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE_SECONDS)
        if self.socket is not path:
            self.socket.connect(path)
        self.descriptors = []
        self._unread = b""

    def send(self, method, parameters=None, **flags):
        name = method if "." in method else f"io.rdmad.Broker.{method}"
        self.socket.sendall(json.dumps({"method": name, "parameters": parameters or {}, **flags}).encode() + b"\0")

    def receive(self):
        while b"\0" not in self._unread:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 4)
            if not data:
                raise EOFError
            self._unread += data
            self.descriptors += descriptors
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def ask(self, method, /, **parameters):
        self.send(method, parameters)
        return self.receive()

    def call(self, method, /, **parameters):
        reply = self.ask(method, **parameters)
        assert "error" not in reply, reply
        return reply["parameters"].get("connection", reply["parameters"])

    def close(self):
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


class Daemon:
    def __init__(self, config="", *flags, simulate=True, token=None, preexec_fn=None, code=None, prefix=()):
        """`code` is a folder with another release's package. It may be changed between starts."""
        self.code = code
        # Not pytest's own folder, whose path can be too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="rdmad-test-"))
        self.socket = str(self.folder / "rdmad.sock")
        self.config_path = self.folder / "rdmad.toml"
        self.token = token
        if token:
            (self.folder / "token").write_text(token + "\n")
            config = f'http.token_file = "token"\n{config}'
        self.config_path.write_text(config)
        self._prefix = prefix
        self._flags = ["--config", self.config_path, "--socket", self.socket, "--listen", "127.0.0.1:0", *flags]
        self._flags += ["--simulate"] * simulate
        self._preexec_fn = preexec_fn
        self._clients = contextlib.ExitStack()

    def start(self):
        with (self.folder / "log").open("w") as log:
            if self.code or self._prefix or self._preexec_fn:
                options = {"stdout": log, "stderr": log, "preexec_fn": self._preexec_fn, "env": environment(self.code)}
                self.process = subprocess.Popen([*self._prefix, BIN / "rdmad", *self._flags], **options)
            else:
                self.process = forked.Forked("rdmad", *self._flags, stdout=log.name)

        def ready():
            assert self.process.poll() is None, self.log
            return re.search(r"is ready on .* https?://(\S+);", self.log)

        self.address = eventually(ready)[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *details):
        self._clients.close()
        self.kill()
        log = self.log
        shutil.rmtree(self.folder)
        assert "Traceback" not in log, log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def host_and_port(self):
        host, _, port = self.address.rpartition(":")
        return host, int(port)

    def varlink(self):
        return self._clients.enter_context(contextlib.closing(Varlink(self.socket)))

    def http(self):
        client = http.client.HTTPConnection(self.address, timeout=PATIENCE_SECONDS)
        return self._clients.enter_context(contextlib.closing(client))

    def request(self, method, path, body=None, headers=None):
        if headers is None:
            headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=PATIENCE_SECONDS)) as client:
            client.request(method, path, body if body is None or isinstance(body, bytes) else json.dumps(body), headers)
            response = client.getresponse()
            data = response.read()
        is_json = "json" in response.headers.get("Content-Type", "")
        return Response(response.status, json.loads(data) if is_json else data.decode(), response.headers)

    def _succeed(self, *arguments):
        response = self.request(*arguments)
        assert response.status < 300, response.body
        return response.body

    def get(self, path):
        return self._succeed("GET", path)

    def post(self, path, /, **body):
        return self._succeed("POST", path, body)

    def open(self, **request):
        return self.post("/v1/connections", **request)

    def act(self, connection, verb, **body):
        return self.post(f"/v1/connections/{connection['id']}/{verb}", **body)

    def show(self, connection):
        return self.get(f"/v1/connections/{connection['id']}")

    def close(self, connection):
        self._succeed("DELETE", f"/v1/connections/{connection['id']}")

    def fault(self, name, kind, **fields):
        self.post(f"/v1/sim/devices/{name}/faults", kind=kind, **fields)

    def metric(self, name, /, **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        samples = [
            sample for family in text_string_to_metric_families(self.get("/metrics")) for sample in family.samples
        ]
        values = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
        return sum(values) if values else None

    def is_empty(self):
        """But for spare QPs, which a library keeps for some seconds."""
        status = self.get("/v1/status")
        if status["rdma_connections"] or status["tcp_connections"]:
            return False
        return status["spare_qps"] or not (status["queue_memory"]["used_bytes"] or self.get("/v1/pool")["used_bytes"])

    def ctl(self, *arguments, check=True, user=None):
        done = forked.run("rdmactl", "--socket", self.socket, *arguments, user=user)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == 0 or not check, done.stderr
        return done


def rungs(connection):
    return [(each["send_wr"], each["recv_wr"], each["refused"]) for each in connection["attempts"]]


_HOLD = """
import sys
from tests.support.daemon import Varlink
line = Varlink(sys.argv[1])
grants = [line.call("Open", block_size=64) for _ in range(int(sys.argv[2]))]
line.close()
print(grants[0]["id"], grants[0]["extents"][0]["slab"], flush=True)
sys.stdin.read()
"""


def hold(daemon, count):
    """Another process that opens connections, prints its first id and slab, and waits."""
    return subprocess.Popen(
        [sys.executable, "-c", _HOLD, daemon.socket, str(count)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
