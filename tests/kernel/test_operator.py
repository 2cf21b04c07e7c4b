"""What an operator gets on a host whose programs have never heard of rdmad."""

import contextlib
import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from rdmad.cli.main import main
from tests.support import links
from tests.support.daemon import Daemon, eventually

NOBODY = 65534


@contextlib.contextmanager
def perftest_pair(device, address, **options):
    common = f"ib_send_bw -d {device} -x 1 -F -s 64 -t 1 -r 16 -q 3 --run_infinitely".split()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(common, **quiet, **options) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        eventually(lambda: "18515" in subprocess.check_output(["ss", "-ltn"], text=True))
        client = stack.enter_context(subprocess.Popen([*common, address], **quiet))
        stack.callback(client.kill)
        eventually(lambda: sum(each["state"] == "RTS" for each in listed("qp", client.pid)) == 3)
        # They have made their objects, and their traffic would only slow the guest.
        for process in (server, client):
            process.send_signal(signal.SIGSTOP)
        yield server


def listed(kind, pid):
    text = subprocess.check_output(["rdma", "-j", "resource", "show", kind], text=True)
    rows = [row for each in json.loads(text) for row in (each if isinstance(each, list) else [each])]
    return [row for row in rows if row.get("pid") == pid]


def doctor(*arguments):
    result = CliRunner().invoke(main, [*arguments, "doctor", "--json", "--interval", "0"], catch_exceptions=False)
    return result.exit_code, {(each["id"], each["subject"]): each for each in json.loads(result.stdout)["findings"]}


def test_an_unmodified_program_is_a_holder_and_doctor_names_its_memlock_limit(in_guest, daemon, device, address):
    def as_nobody():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        os.setuid(NOBODY)

    Path("/dev/infiniband/uverbs0").chmod(0o666)
    with perftest_pair(device, address, preexec_fn=as_nobody) as server:
        name = f"pid:{server.pid}"
        (holder,) = eventually(
            lambda: [each for each in daemon.get(f"/v1/holders?holder={name}")["items"] if each["qps"] == 3]
        )
        assert [holder[key] for key in ("command", "user", "managed", "memlock_limit_bytes")] == [
            "ib_send_bw",
            "nobody",
            False,
            65536,
        ]
        assert [holder[f"{kind}s"] for kind in ("qp", "cq", "mr")] == [
            len(listed(kind, server.pid)) for kind in ("qp", "cq", "mr")
        ]
        assert holder["mr_bytes"] == sum(each["mrlen"] for each in listed("mr", server.pid)) > 0
        assert holder["pinned_bytes"] > 0
        eventually(lambda: daemon.get(f"/v1/devices/{device}")["qps"] == 7)
        for socket in (daemon.socket, "/absent"):
            exit_code, findings = doctor("--socket", socket)
            assert (exit_code, "memlock limit of 64 KiB" in findings["memlock_low", name]["evidence"]) == (1, True)
    (gone,) = eventually(lambda: daemon.get(f"/v1/holders?state=exited&holder={name}")["items"])
    assert (gone["command"], gone["peak"]["qps"]) == ("ib_send_bw", 3)


def test_doctor_names_a_port_that_is_down(daemon, device, renewed_device):
    links.set_state("down")
    eventually(lambda: daemon.get(f"/v1/devices/{device}")["ports"][0]["state"] == "down")
    exit_code, findings = doctor()
    assert (exit_code, findings["port_down", f"{device}/1"]["severity"]) == (1, "failure")


@pytest.fixture
def cgroup(in_guest):
    folder = Path("/sys/fs/cgroup/limited.slice/limited-job.slice")
    folder.mkdir(parents=True)
    yield folder
    folder.rmdir()
    folder.parent.rmdir()


def test_a_cgroup_quota_binds_an_unmodified_program_and_returns_with_the_device(cgroup, device, renewed_device):
    def is_limited():
        return f"{device} hca_handle=max hca_object=1" in (cgroup / "rdma.max").read_text()

    with Daemon('[[quota]]\ncgroup = "/limited.slice/limited-job.slice"\nhca_object = 1', simulate=False):
        assert is_limited()
        assert "hca_object=max" in (cgroup.parent / "rdma.max").read_text()
        done = subprocess.run(
            [
                "sh",
                "-c",
                f"ib_send_bw -d {device} -x 1 -F & sleep 3; ib_send_bw -d {device} -x 1 -F 127.0.0.1; wait $!",
            ],
            preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"),
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert (done.returncode, "Couldn't create IB resources" in done.stderr) == (1, True), done.stderr
        links.delete(device)
        links.add(device)
        eventually(is_limited)


def test_selftest_works_beside_a_daemon_that_only_monitors(start_daemon, device):
    daemon = start_daemon("monitor_only = true", simulate=False)
    report = json.loads(daemon.ctl("selftest", "--device", device, "--json").stdout)
    assert {each["check"]: each["result"] for each in report["devices"][0]["checks"]}["rdma"] == "ok"
