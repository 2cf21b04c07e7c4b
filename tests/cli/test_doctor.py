import json
import os
import subprocess
import threading

import pytest
from click.testing import CliRunner

from rdmad.cli.main import main
from rdmad.config.settings import Doctor
from rdmad.diagnosis.checks import cgroups, memlock
from rdmad.diagnosis.snapshot import Host, Snapshot
from rdmad.host import launchers
from rdmad.host.cgroups import Place
from rdmad.host.process import Facts
from rdmad.monitor import holder_views, host_readers
from rdmad.monitor.census import Entry, Sighting
from rdmad.monitor.host_readers import LIVE, Roots
from tests.support import forked
from tests.support.daemon import BIN, device
from tests.support.health import GPU, write_adapter, write_bridge, write_function
from tests.support.sysfs import write_device, write_tree

POD = "/kubepods/burstable/pod12345678-1234-1234-1234-123456789abc/1"


def doctor(*arguments):
    done = forked.run("rdmactl", "doctor", "--json", *arguments)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, [(each["id"], each["subject"]) for each in json.loads(done.stdout)["findings"]]


def judge(unit_limits=None, **facts):
    holders = [holder_views.holder(Entry(1, "pid:7", None, Sighting(1, 7, Facts(command="train", **facts))))]
    return list(
        memlock.CHECK.rule(Snapshot(0, Doctor(), [], Host(unit_memlock_bytes=unit_limits or {}), holders=holders))
    )


@pytest.mark.parametrize(
    ("cgroup", "unit_limits", "words"),
    [
        (POD, {}, "LimitMEMLOCK=infinity on containerd.service"),
        ("/system.slice/train.service", {"train.service": 65536}, "systemctl edit train.service`, set LimitMEMLOCK"),
        ("/system.slice/train.service", {"train.service": None}, "but this process does not: restart"),
        ("/user.slice/session-1.scope", {}, "LimitMEMLOCK=infinity on the parent unit"),
    ],
)
def test_the_advice_for_a_low_memlock_limit_names_the_unit_that_sets_it(cgroup, unit_limits, words):
    (finding,) = judge(unit_limits, memlock_limit_bytes=65536, place=Place((cgroup,), (cgroup,)))
    assert not finding.makes_unfit
    assert (finding.id, finding.severity, "64 KiB" in finding.evidence, words in finding.fix) == (
        "memlock_low",
        "failure",
        True,
        True,
    )


def test_a_limit_that_does_not_bind_is_no_finding():
    assert judge(memlock_limit_bytes=8 << 20, memlock_exempt=True) == judge() == []


def test_a_launcher_with_a_low_limit_is_a_warning(monkeypatch):
    monkeypatch.setattr(launchers, "running", lambda names: [("slurmd", 8 << 20), ("crio", None)])
    node = Snapshot(0, Doctor(), ["a device"])
    node.host = Host(launcher_memlock_bytes=host_readers.launcher_memlock_bytes(LIVE, node))
    findings = memlock.CHECK.rule(node)
    assert [each[:3] for each in findings] == [("memlock_low", "warning", "slurmd")]


@pytest.mark.parametrize(("used", "found"), [(8, []), (9, ["warning"]), (10, ["failure"])])
def test_a_cgroup_that_is_filling_up(tmp_path, used, found):
    files = {"max": "hca_handle=max hca_object=10", "current": f"hca_handle=1 hca_object={used}"}
    tree = {f"fs/cgroup/a.slice/rdma.{name}": f"mlx5_0 {text}" for name, text in files.items()}
    write_tree(tmp_path, tree | {"fs/cgroup/cgroup.subtree_control": "rdma", "fs/cgroup/cgroup.controllers": "rdma"})
    node = Snapshot(0, Doctor(), [], Host(cgroup_limits=host_readers.cgroup_limits(Roots(tmp_path), None)))
    assert [each.severity for each in cgroups.CHECK.rule(node)] == found


def test_a_lost_adapter_fails_and_an_uncabled_port_does_not(tmp_path):
    write_device(tmp_path, "a")
    write_device(tmp_path, "b", **{"ports/1/state": "1: DOWN"})

    def with_config(text, *arguments):
        (tmp_path / "rdmad.toml").write_text(f"[doctor]\n{text}")
        return doctor("--sysfs", tmp_path, "--config", tmp_path / "rdmad.toml", "--interval", "0", *arguments)

    assert with_config("") == (0, [("port_down", "b/1")])
    assert with_config("expect_ports = 1") == with_config("", "--ignore", "port_down:b/1") == (0, [])
    assert with_config("expect_ports = 2") == (1, [("ports_missing", "host"), ("port_down", "b/1")])
    assert with_config("expect_ports = 1\nexpect_rate_gbps = 200") == (1, [("port_slow", "a/1")])
    assert with_config("expect_prots = 1") == with_config('ignore = ["prot_down"]') == (2, [])


def test_rising_errors_and_a_link_local_gid_are_found(tmp_path):
    counters = {"ports/1/counters/symbol_error": 0, "ports/1/counters/link_downed": 9}
    folder = write_device(tmp_path, "a", gids=[(0, "fe80::1", "RoCE v2")], **counters)
    stop = threading.Event()

    def count_up():
        for count in range(10_000):
            (tmp_path / "next").write_text(str(count))
            (tmp_path / "next").replace(folder / "ports/1/counters/symbol_error")
            if stop.wait(0.01):
                return

    (thread := threading.Thread(target=count_up)).start()
    try:
        assert doctor("--sysfs", tmp_path) == (0, [("gid_not_routable", "a/1"), ("errors_rising", "a/1")])
    finally:
        stop.set()
        thread.join()


def test_with_a_daemon_it_sees_headroom_ports_and_fallbacks(start_daemon):
    daemon = start_daemon(device(max_qp=1))
    assert doctor() == (0, [])
    daemon.open()
    daemon.open()
    daemon.fault("sim0", "port_down")
    assert doctor() == (
        1,
        [("port_down", "sim0/1"), ("port_lost", "sim0/1"), ("headroom_low", "sim0"), ("recent_fallback", "qp_count")],
    )
    assert "Fix: " in daemon.ctl("doctor", check=False).stdout
    assert "qp_count" in daemon.ctl("top").stdout
    assert "no active port" in daemon.ctl("explain").stdout
    assert daemon.get("/v1/connections")["total"] == 2


def test_a_cgroup_limit_that_was_just_changed_shows_at_once(start_daemon, tmp_path):
    write_device(tree := tmp_path / "sys", "a")
    write_tree(tree / "fs/cgroup", {"cgroup.subtree_control": "rdma", "cgroup.controllers": "rdma"})
    daemon = start_daemon("", "--sysfs", tree, simulate=False)
    for limit, is_found in ((100, False), (4, True), (100, False)):
        files = {"rdma.max": f"a hca_handle=max hca_object={limit}", "rdma.current": "a hca_handle=1 hca_object=4"}
        write_tree(tree / "fs/cgroup/a.slice", files)
        assert ("cgroup_limit" in [each["id"] for each in daemon.get("/v1/findings")["items"]]) == is_found


def test_a_check_that_is_left_out_is_named_and_the_run_of_tests_goes_on(tmp_path):
    way = ("00:01.0", "01:00.0")
    write_adapter(tmp_path, "a", *way, "02:00.0", "03:00.0")
    write_function(tmp_path, *way, "02:01.0", "04:00.0", **GPU)
    write_bridge(tmp_path, *way, "02:01.0", size_bytes=64)
    done = CliRunner().invoke(main, ["doctor", "--sysfs", str(tmp_path), "--interval", "0"])
    assert (done.exit_code, "Left out: the check of ACS" in done.stdout) == (0, True)


def test_it_ends_though_a_device_never_answers(tmp_path):
    write_device(tmp_path, "a")
    counters = write_tree(tmp_path / "class/infiniband/a/ports/1/counters", {"symbol_error": 0})
    os.mkfifo(counters / "link_downed")
    command = [BIN / "rdmactl", "doctor", "--json", "--interval", "0", "--sysfs", tmp_path]
    done = subprocess.run(command, capture_output=True, timeout=100)
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["id"]) == (1, "device_stuck")
