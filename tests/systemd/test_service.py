"""The tests of drop-ins come last, because they leave the running daemon with more privilege."""

import contextlib
import os
import re
import resource
import shutil
import signal
import stat
from pathlib import Path

import pytest

from tests.support.daemon import Varlink, eventually
from tests.systemd.service import STAGE, as_nobody, run
from tests.systemd.traffic import grants, numbered_stream

MAD_QUEUE = {"device": "rxe0", "mgmt_class": 0x09}


@pytest.fixture
def example(service):
    # The checkout may lie where other users cannot reach it.
    return shutil.copy(STAGE / "grant", "/tmp/grant")


def test_the_units_start_and_list_the_device(service):
    assert (service.unit_property("ActiveState"), service.unit_property("UnitFileState")) == ("active", "enabled")
    assert service.unit_property("StatusText")
    assert [(each["name"], each["usable"]) for each in service.get("/v1/devices")["items"]] == [("rxe0", True)]
    assert Path("/proc", service.unit_property("MainPID")).owner() == "rdmad"


def test_systemd_finds_no_fault_and_little_exposure(service):
    verified = run("systemd-analyze", "verify", "rdmad.service", "rdmad.socket", "rdmad-root.service")
    assert verified.stdout + verified.stderr == ""
    for unit in ("rdmad.service", "rdmad-root.service"):
        report = run("systemd-analyze", "security", unit).stdout
        assert float(re.search(r"Overall exposure level for .*: ([\d.]+)", report)[1]) <= 2.5, report
        print(report.splitlines()[-1])


def test_only_the_group_may_take_grants(service, example):
    path = Path(service.socket)
    assert (path.group(), stat.S_IMODE(path.stat().st_mode)) == ("rdma", 0o662)
    assert not path.with_name("books.sqlite3").stat().st_mode & 0o077
    assert "only root and the group" in run(example, check=False, **as_nobody()).stderr


def test_the_c_example_sends_from_a_slab(example):
    assert run(example, **as_nobody("rdma")).stdout == "Granted 64/192 on rxe0\nReceived: hello from a slab\n"


def test_the_c_example_refuses_what_the_kernel_cannot_make(example):
    # How much address space the libraries take varies, so close in on the point where the first offer fails.
    for mib in range(24, 6, -2):
        lines = run("prlimit", f"--as={mib << 20}", example, "8192", "24576").stdout.splitlines()
        if not lines[0].startswith("Granted"):
            break
    assert re.fullmatch(r"Refused 8192/24576 at (create_qp|register): Cannot allocate memory", lines[0]), lines
    assert lines[1:] == ["Granted 4096/12288 on rxe0", "Received: hello from a slab"]


def test_the_sandbox_leaves_other_users_limits_readable(example):
    def little_memlock():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))

    # No offer is refused, because the daemon knows the limit before it makes one.
    done = run(example, check=False, preexec_fn=little_memlock, **as_nobody("rdma"))
    assert (done.returncode, done.stdout) == (3, "Use TCP: memlock\n")


def test_a_stream_loses_nothing_through_reloads_a_kill_and_a_freeze(service):
    with numbered_stream() as stream:
        _, grant_id = next(stream)
        before = grants(service)
        assert len(before) == 2 and grant_id in before

        def still_flows():
            assert next(stream)[1] == grant_id
            assert grants(service) == before

        def budget():
            return service.get("/v1/status")["queue_memory"]["limit_bytes"]

        pid = service.unit_property("MainPID")
        service.config_path.write_text("[sizing]\nqueue_memroy = 1\n")
        assert run("systemctl", "reload", "rdmad.service", check=False).returncode != 0
        eventually(lambda: "sizing.queue_memroy" in service.log)
        service.config_path.write_text('[sizing]\nqueue_memory = "123MiB"\n')
        run("systemctl", "reload", "rdmad.service")
        eventually(lambda: budget() == 123 << 20)
        assert service.unit_property("MainPID") == pid
        still_flows()

        for restarts, blow in enumerate((signal.SIGKILL, signal.SIGSTOP), start=1):
            os.kill(int(service.unit_property("MainPID")), blow)
            eventually(lambda: service.unit_property("NRestarts") == str(restarts))  # noqa: B023
            # systemd holds the socket, so this call waits for the next daemon.
            with contextlib.closing(Varlink(service.socket)) as client:
                assert client.call("ListConnections")["total"] == 2
            eventually(lambda: service.unit_property("ActiveState") == "active")
            still_flows()
        # The watchdog's SIGABRT leaves the stacks in the journal.
        assert "Fatal Python error: Aborted" in service.log
        print(f"{next(stream)[0]} messages came back")


def test_mads_need_their_drop_in(service):
    with contextlib.closing(Varlink(service.socket)) as client:
        assert (
            "no permission to open the umad device" in client.ask("OpenMadQueue", **MAD_QUEUE)["parameters"]["detail"]
        )
    with service.restarted_with("mads.conf"), contextlib.closing(Varlink(service.socket)) as client:
        client.call("OpenMadQueue", **MAD_QUEUE)
        assert client.call("ListMadQueues")["total"] == 1
        assert "CapEff:\t0000000000000000" in Path(f"/proc/{service.unit_property('MainPID')}/status").read_text()


def test_rdmad_root_sets_cgroup_limits_and_lifts_one_whose_quota_went_while_it_was_down(service):
    def objects_allowed():
        return Path("/sys/fs/cgroup/jobs.slice/rdma.max").read_text().split()[2]

    run("systemctl", "start", "jobs.slice")
    service.config_path.write_text('[[quota]]\ncgroup = "/jobs.slice"\nhca_object = 7\n')
    os.kill(int(service.unit_property("MainPID")), signal.SIGHUP)
    eventually(lambda: "set rdma.max of cgroup /jobs.slice on" in service.log)
    assert (objects_allowed(), service.get("/v1/status")["quotas"][0]["error"]) == ("hca_object=7", None)
    run("systemctl", "stop", "rdmad-root.service")
    assert service.get("/v1/status")["quotas"][0]["error"] == "rdmad-root is not running"
    service.config_path.write_text("")
    run("systemctl", "start", "rdmad-root.service")
    eventually(lambda: objects_allowed() == "hca_object=max")
