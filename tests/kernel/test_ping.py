"""`rdmactl serve` and `rdmactl ping`, from end to end."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from rdmad.cli.main import main
from tests.support.daemon import BIN, eventually


@contextlib.contextmanager
def running(daemon, *arguments):
    command = [BIN / "rdmactl", "--socket", daemon.socket, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(daemon, device, address):
    with running(daemon, "serve", f"{address}:0", "--device", device, "--json") as process:
        process.address = f"{address}:{json.loads(process.stdout.readline())['port']}"
        yield process


def packets_sent(device):
    ports = Path("/sys/class/infiniband", device, "ports")
    counters = [*ports.glob("*/counters/port_xmit_packets")] or [*ports.glob("*/hw_counters/sent_pkts")]
    return sum(int(counter.read_text()) for counter in counters)


@pytest.mark.parametrize("size", [0, 1, 64, 4096, 65_537, 1 << 20, 8 << 20])
def test_checked_messages_go_through_the_port(daemon, device, server, size):
    before = packets_sent(device)
    # In this process, to spare a start of Python for each size.
    arguments = ["ping", server.address, "--device", device, "--count", "2", "--size", str(size), "--json"]
    result = CliRunner().invoke(main, ["--socket", daemon.socket, *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    expected = {"transport": "rdma", "device": device, "simulated": False, "reason": None, "received": 2, "size": size}
    assert {key: report[key] for key in expected} == expected
    # Two messages each way. The kernel caches counters for a moment.
    mtu = max(port["mtu"] for port in daemon.get(f"/v1/devices/{device}")["ports"])
    eventually(lambda: packets_sent(device) - before >= 4 * max(1, size // mtu))


def test_rest_and_metrics_show_both_ends(daemon, device, server):
    with running(daemon, "ping", server.address, "--device", device, "--count", "2", "--interval", "3600") as ping:
        assert "Over RDMA" in ping.stdout.readline()
        ends = daemon.get(f"/v1/connections?device={device}&transport=rdma&state=active")["items"]
        assert sorted(end["holder"] for end in ends) == sorted([f"pid:{server.pid}", f"pid:{ping.pid}"])
        assert daemon.metric("rdmad_connections", device=device, transport="rdma") == 2
        assert daemon.metric("rdmad_connections", transport="tcp") == 0
