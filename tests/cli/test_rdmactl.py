import contextlib
import json
import os
import signal
import subprocess

import pytest

from tests.support.daemon import BIN, Daemon


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def server(daemon):
    command = [BIN / "rdmactl", "--socket", daemon.socket, "serve", "127.0.0.1:0", "--device", "sim1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield f"127.0.0.1:{json.loads(process.stdout.readline())['port']}"
        process.terminate()
        assert process.wait() == 0


@pytest.mark.parametrize("size", [0, 8 << 20])
def test_ping_checks_its_replies_between_two_processes(daemon, server, size):
    result = json.loads(daemon.ctl("ping", server, "--size", size, "--count", 2, "--json").stdout)
    assert (result["transport"], result["simulated"], result["received"], result["reason"]) == ("rdma", True, 2, None)


def test_a_fault_shows_in_the_next_ping(daemon, server):
    daemon.ctl("sim", "fail-create", "sim0", "--count", 1)
    text = daemon.ctl("ping", server, "--device", "sim0", "--send-wr", 256, "--recv-wr", 768).stdout
    assert "128/384 on simulated sim0 port 1, where 256/768 was asked" in text


def test_tables_keep_other_peoples_text_as_text(daemon):
    connection = daemon.open(holder="[bold]\x1b[2J:smile:", device="absent")
    for command in ("connections", "holders"):
        assert r"[bold]\x1b[2J:smile:" in daemon.ctl(command).stdout
    assert json.loads(daemon.ctl("connections", "--transport", "tcp", "--json").stdout)["items"] == [connection]


@pytest.mark.parametrize(
    ("command", "words"), [("status", "3 (simulated)"), ("devices", "mana (simulated)"), ("pool", "reserve")]
)
def test_each_view_has_a_table_and_json(daemon, command, words):
    assert words in daemon.ctl(command).stdout
    assert json.loads(daemon.ctl(command, "--json").stdout).keys() == daemon.get(f"/v1/{command}").keys()


def test_a_storm_compares_pooled_with_unpooled(daemon):
    result = json.loads(daemon.ctl("sim", "storm", "-n", 50, "--max-order", 3, "--json").stdout)
    keys = ("back_on_rdma", "at_full_depth", "new_registrations", "allocated_bytes")
    assert [result["pooled"][key] for key in keys] == [50, 50, 0, 0]
    assert [result["unpooled"][key] for key in keys] == [50, 0, 50, 50 * 128 * 256]
    assert daemon.get("/v1/devices/sim0")["connections"] == 0


def test_errors_are_one_line(daemon, tmp_path):
    assert daemon.ctl("sim", "remove", "sim9", check=False).stderr == "Error: there is no simulated device sim9\n"
    done = subprocess.run([BIN / "rdmactl", "--socket", tmp_path / "none", "status"], capture_output=True, text=True)
    assert (done.returncode, "Is it running?" in done.stderr) == (1, True)


def test_top_redraws_in_a_terminal_until_it_is_interrupted(daemon):
    screen, terminal = os.openpty()
    command = [BIN / "rdmactl", "--socket", daemon.socket, "top", "--interval", "0.1"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160", "LINES": "50"}
    with (
        subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as top,
        os.fdopen(screen, "rb", 0) as shown,
    ):
        os.close(terminal)
        seen = b""
        while b"sim2/1" not in seen:
            seen += shown.read(65536)
        connection = daemon.open(holder="latecomer")
        while b"latecomer" not in seen:
            seen += shown.read(65536)
        top.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while True:
                seen += shown.read(65536)
    assert b"Traceback" not in seen
    daemon.close(connection)
