"""`rdmactl health`, and the one list of findings behind it, `doctor`, REST and the metrics."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from tests.support import forked
from tests.support.daemon import device, eventually, hold
from tests.support.health import DOWN
from tests.support.sysfs import write_device, write_tree

QUICK = "doctor.every_seconds = 0.2\n"


def rdmactl(*arguments):
    done = forked.run("rdmactl", *arguments)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout.strip()


def health(*arguments):
    """A machine that is busy with other tests may miss the deadline, which is no verdict."""
    return eventually(
        lambda: (answer := rdmactl("health", *arguments))[0] != 2 and "unresponsive" not in answer[1] and answer
    )


def listed(daemon):
    return [(each["id"], each["severity"], each["subject"]) for each in daemon.get("/v1/findings")["items"]]


def test_a_lost_port_fails_the_node_everywhere_until_it_returns_or_is_cleared(start_daemon):
    daemon = start_daemon()
    assert health() == (0, "ok")
    daemon.fault("sim1", "port_down")
    assert health() == (1, "port_lost sim1/1: The port has worked in this boot, and is now down.")
    expected = [("port_lost", "failure", "sim1/1"), ("port_down", "warning", "sim1/1")]
    status, report = rdmactl("doctor", "--json")
    assert (status, [(each["id"], each["severity"], each["subject"]) for each in json.loads(report)["findings"]]) == (
        1,
        expected,
    )
    assert (listed(daemon), daemon.get("/v1/findings")["verdict"]) == (expected, "unfit")
    assert daemon.metric("rdmad_finding", id="port_lost", severity="failure", subject="sim1/1") == 1
    assert "the node is unfit: port_lost sim1/1" in daemon.log
    daemon.fault("sim1", "port_up")
    assert (health(), daemon.metric("rdmad_finding")) == ((0, "ok"), None)
    daemon.fault("sim1", "remove")
    daemon.fault("sim0", "rename", new_name="renamed")
    assert health()[1].startswith("port_lost sim1: The device")
    for typo in ("sim", "", "sim2/9"):
        eventually(lambda typo=typo: "there is no device or port" in rdmactl("health", "--clear", typo)[1])
    assert health("--clear", "sim1") == (0, "ok")


def test_flaps_that_are_over_still_fail_the_node(start_daemon):
    daemon = start_daemon()
    for flaps in range(1, 6):
        daemon.fault("sim0", "port_down")
        daemon.fault("sim0", "port_up")
        assert listed(daemon) == [("link_flapping", "failure", "sim0/1")] * (flaps >= 3)
    assert health() == (1, "link_flapping sim0/1: The link has dropped 5 times within an hour.")
    assert health("--clear", "all") == (0, "ok")


def test_no_jobs_trouble_fails_the_node(start_daemon):
    daemon = start_daemon(device(max_qp=1))
    with hold(daemon, 2) as holder:
        holder.stdout.readline()
        daemon.fault("sim0", "refuse")
        scopes = {each["id"]: each["scope"] for each in daemon.get("/v1/findings")["items"]}
        assert scopes == dict.fromkeys(("headroom_low", "recent_fallback", "verbs_refused"), "job")
        first, second = ([each["since"] for each in daemon.get("/v1/findings")["items"]] for _ in range(2))
        assert first == second
        assert (health(), rdmactl("doctor")[0], daemon.metric("rdmad_finding")) == ((0, "ok"), 1, None)


@pytest.fixture
def tree(tmp_path):
    for name in ("a", "b"):
        write_device(tmp_path / "sys", name, node_guid=f"0011:2233:4455:667{name}")
    write_device(tmp_path / "sys", "spare", **DOWN)
    write_device(tmp_path / "sys", "vf", **{"device/physfn/vendor": "0x15b3"})
    return tmp_path / "sys"


def test_a_loss_outlives_the_daemon_and_neither_an_uncabled_port_nor_a_pods_function_is_one(start_daemon, tree):
    daemon = start_daemon(QUICK, "--sysfs", tree, simulate=False)
    eventually((daemon.folder / "ports.json").exists)
    daemon.kill()
    shutil.rmtree(tree / "class/infiniband/vf")
    (tree / "class/infiniband/a").rename(tree / "class/infiniband/renamed")
    assert health("--sysfs", tree) == (0, "ok, with warnings: port_down")
    shutil.rmtree(tree / "class/infiniband/b")
    assert health("--sysfs", tree)[1].startswith("port_lost b:")
    daemon.start()
    assert health()[1].startswith("port_lost b:")
    daemon.config_path.write_text('devices.exclude = ["b"]')
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.get("/v1/findings")["verdict"] == "fit")


def test_expectations_from_a_good_node_fail_a_bad_one_and_doctor_keeps_its_own_config(start_daemon, tree, tmp_path):
    config = tmp_path / "expected.toml"
    config.write_text(rdmactl("doctor", "--expectations", "--sysfs", tree)[1])
    assert health("--sysfs", tree, "--config", config) == (0, "ok")
    write_tree(tree, {"class/infiniband/b/ports/1/rate": "25 Gb/sec (1X EDR)"})
    assert health("--sysfs", tree, "--config", config)[1].startswith("port_slow b/1:")
    start_daemon('doctor = {expect_ports = 9, ignore = ["port_slow"]}', "--sysfs", tree, simulate=False)
    assert "ports_missing" in [each["id"] for each in json.loads(health("--json")[1])["findings"]]
    assert health("--config", config)[1].startswith("port_slow b/1:")
    assert [
        each["id"]
        for each in json.loads(rdmactl("doctor", "--json", "--config", config)[1])["findings"]
        if each["severity"] == "failure"
    ] == ["port_slow"]


def test_the_daemon_watches_the_counters_and_a_device_that_hangs(start_daemon, tree):
    counter = write_tree(tree / "class/infiniband/a/ports/1/counters", {"symbol_error": 0}) / "symbol_error"
    daemon = start_daemon(QUICK, "--sysfs", tree, simulate=False)
    values = iter(range(200, 1 << 20, 200))
    eventually(lambda: counter.write_text(str(next(values))) and ("errors_rising", "warning", "a/1") in listed(daemon))
    os.mkfifo(counter.with_name("link_downed"))
    eventually(lambda: ("device_stuck", "failure", "a") in listed(daemon))
    assert health()[1].startswith("device_stuck a:")
    eventually(lambda: "device_stuck" in (daemon.folder / "ports.json").read_text())
    daemon.kill()
    assert health("--sysfs", tree)[1].startswith("device_stuck a:")


def test_flaps_that_only_the_port_has_counted_outlive_the_daemon(start_daemon, tree):
    counter = write_tree(tree / "class/infiniband/a/ports/1/counters", {"link_downed": 0}) / "link_downed"
    daemon = start_daemon(QUICK, "--sysfs", tree, simulate=False)
    values = iter(range(1, 250))
    eventually(
        lambda: (
            counter.write_text(str(next(values))) and not time.sleep(0.2) and listed(daemon)[0][0] == "link_flapping"
        )
    )
    eventually(
        lambda: len(json.loads((daemon.folder / "ports.json").read_text())["devices"]["a"]["ports"]["1"]["drops"]) >= 3
    )
    daemon.kill()
    daemon.start()
    assert health()[1].startswith("link_flapping a/1")


@pytest.mark.parametrize(
    ("status", "line", "reason", "state"),
    [
        (1, "port_lost a", "none", "DRAIN"),
        (1, "port_lost b", "rdmad: port_lost a", "DRAIN"),
        (1, "port_lost a", "being repaired", None),
        (1, "", "none", None),
        (2, "cannot tell", "rdmad: port_lost a", None),
        (0, "ok", "rdmad: port_lost a", "RESUME"),
        (0, "ok, with warnings: daemon_unresponsive", "rdmad: port_lost a", None),
        (0, "ok", "being repaired", None),
    ],
)
def test_the_script_for_slurm_touches_only_its_own_drains(tmp_path, status, line, reason, state):
    """tests/systemd runs it under a real Slurm."""
    for name, body in {
        "rdmactl": f"echo '{line}'; case $2:'{line}' in --was:*warnings*) exit 2 ;; esac; exit {status}",
        "sinfo": f"echo '{reason}'",
        "scontrol": "echo $3",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    said = subprocess.run(["deploy/slurm/health-check"], env={"PATH": tmp_path}, capture_output=True, text=True).stdout
    assert said == (f"State={state}\n" if state else "")


def test_it_answers_when_the_daemon_or_a_device_hangs(start_daemon, tree, tmp_path):
    """Its waits are bounded in the code. Without them, these would meet the test's own limit."""
    daemon = start_daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    (config := tmp_path / "only.toml").write_text('devices.exclude = ["*"]')
    status, line = eventually(lambda: (answer := rdmactl("health", "--config", config))[0] != 2 and answer)
    assert (status, line.startswith("ok, with warnings: daemon_unresponsive")) == (0, True)
    (state := tree / "class/infiniband/a/ports/1/state").unlink()
    os.mkfifo(state)
    eventually(lambda: rdmactl("health", "--sysfs", tree) == (2, "cannot tell: a did not answer within 0.6 s"))


def test_a_bad_config_cannot_tell(tmp_path):
    (config := tmp_path / "bad.toml").write_text('doctor.severity = {prot_down = "failure"}')
    eventually(
        lambda: (
            "no finding has the id prot_down" in (answer := rdmactl("health", "--config", config))[1] and answer[0] == 2
        )
    )
