"""Two guests, joined by two cables. The tests run outside them both, so that they can take one away."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import eventually

ANSWER_SECONDS = 240


class Host:
    """Its RDMA device is on net0. Connections are made over net1, so that TCP outlives what befalls net0."""

    def __init__(self, wire, number):
        self.address = f"198.51.100.{number}"
        self._folder = wire / f"host{number}"
        self._folder.mkdir()
        self._orders = itertools.count()
        guest = ["tools/rdma-vm", "-d", self._folder, "-r", ".venv", "-r", "daemon"]
        with (wire / f"host{number}.log").open("w") as self._log:
            self._guest = subprocess.Popen(
                [*guest, ".venv/bin/python", "-m", "tests.two_hosts.agent", self._folder],
                env=os.environ
                | {
                    "VM_WIRE": str(wire),
                    "VM_HOST": str(number),
                    "VM_CPUS": "1",
                    "VM_SECONDS": "1500",
                    "TMPDIR": str(wire),
                },
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )

    def tell(self, *order):
        """Gives a function that waits for the answer."""
        path = self._folder / f"{next(self._orders)}.order"
        (self._folder / "order").write_text(json.dumps(order))
        (self._folder / "order").rename(path)

        def is_answered():
            assert self._guest.poll() is None, Path(self._log.name).read_text()
            return path.with_suffix(".answer").exists()

        def answer():
            eventually(is_answered, ANSWER_SECONDS)
            found = json.loads(path.with_suffix(".answer").read_text())
            assert "error" not in found, found["error"]
            return found["result"]

        return answer

    def ask(self, *order):
        return self.tell(*order)()

    def rdmactl(self, *arguments):
        status, output = self.ask("rdmactl", *arguments, "--json")
        assert status == 0, output
        return json.loads(output)

    def get(self, path):
        return json.loads(self.ask("fetch", path)[2])

    def start_daemon(self):
        self.ask("start", "rdmad", "rdmad")
        self.wait_for_port()

    def wait_for_port(self, mtu=1024):
        def is_ready():
            devices = [each for each in self.get("/v1/devices")["items"] if each["usable"]]
            return any((port["state"], port["mtu"]) == ("active", mtu) for each in devices for port in each["ports"])

        eventually(lambda: "is ready" in self.ask("output", "rdmad"))
        eventually(is_ready)

    def pull_the_plug(self):
        if self._guest.poll() is None:
            os.killpg(self._guest.pid, signal.SIGKILL)
        self._guest.wait()


@contextlib.contextmanager
def changed(hosts, command, undo):
    for host in hosts:
        host.ask("sh", command)
    try:
        yield
    finally:
        for host in hosts:
            host.ask("sh", undo)


@pytest.fixture(scope="session")
def hosts():
    with contextlib.ExitStack() as stack:
        wire = Path(tempfile.mkdtemp(prefix="rdmad-wire-"))  # Not pytest's, whose path can be too long for a socket.
        stack.callback(shutil.rmtree, wire)
        both = []
        for number in (1, 2):
            both.append(Host(wire, number))
            stack.callback(both[-1].pull_the_plug)
        for started in [host.tell("start", "rdmad", "rdmad") for host in both]:
            started()
        for host in both:
            host.wait_for_port()
        yield both
