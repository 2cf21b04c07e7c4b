"""Unmodified programs that die, under the shipped rdmad-root.service."""

import contextlib
import json
import re
import resource
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from rdmad.cli.main import main
from tests.support.daemon import eventually
from tests.support.manual import blocks, shows
from tests.systemd.programs import ADDRESS, CGROUPS, UCX, as_unit, attempt, listens, serving
from tests.systemd.service import DROP_INS, NOBODY, PREFIX, ROOT, STAGE, as_nobody, run

WRITE_BW = "ib_write_bw -d rxe0 -x 1 -F"
PERFTEST_PORT, UCX_PORT, FABRIC_PORT = 18515, 13337, 47592
ROOT_DROP_IN = Path("/etc/systemd/system/rdmad-root.service.d/test.conf")


@pytest.fixture(scope="module", autouse=True)
def tracing(installed):
    for name in ("verbs_user", "grant", "unmodified"):
        shutil.copy(STAGE / name, "/run")
    Path("/dev/infiniband/uverbs0").chmod(0o666)
    # For `systemd-run --wait`, and for Slurm.
    run("systemd-sysusers", "--inline", "u messagebus -")
    run("systemctl", "start", "dbus.service")

    def is_settled():
        return (
            "is starting" not in (detail := installed.get("/v1/status")["tracing_detail"])
            and "not running" not in detail
        )

    eventually(is_settled)
    assert (status := installed.get("/v1/status"))["tracing"] == "on", status
    assert status["tracing_gaps"] == []


def ctl(*arguments):
    """In this process, since starting Python is slow under emulation."""
    return " ".join(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout.split())


def refusals(service, job=None):
    return service.get(f"/v1/refusals?limit=1000{f'&job={job}' if job else ''}")["items"]


def told_of(service, job):
    """What `refusals`, `doctor` and `doctor --job` each say, once the job has ended."""
    eventually(lambda: refusals(service, job))
    eventually(lambda: service.get(f"/v1/jobs/{job}")["state"] == "ended")
    return [ctl("refusals", "--job", job), ctl("doctor", "--interval", "0"), ctl("doctor", "--job", job)]


def assert_all_say(texts, *words):
    assert not [(word, text) for text in texts for word in words if word not in text]


def test_healthy_programs_give_no_finding(service, limited_slice):
    earlier, findings = len(refusals(service)), ctl("doctor", "--interval", "0").count("verbs_refused")

    def rping_listens():
        return "LISTEN" in run("rdma", "resource", "show", "cm_id").stdout

    for server, is_ready, client in (
        (f"{WRITE_BW} -n 5", lambda: listens(PERFTEST_PORT), f"{WRITE_BW} -n 5 {ADDRESS}"),
        (f"rping -s -a {ADDRESS} -C 3", rping_listens, f"rping -c -a {ADDRESS} -C 3"),
        (pingpong := "fi_pingpong -p verbs -e msg -I 3 -S 64", lambda: listens(FABRIC_PORT), f"{pingpong} {ADDRESS}"),
        (UCX, lambda: listens(UCX_PORT), f"{UCX} {ADDRESS}"),
    ):
        with serving(server, is_ready):
            status, output = attempt(as_unit("healthy", client, "LimitMEMLOCK=infinity"))
        assert status == 0, output
    # Our own ladder. How much address space the libraries take varies, so close in on where the first offer fails.
    for mib in range(24, 6, -2):
        if "Refused" in run("prlimit", f"--as={mib << 20}", "/run/grant", "8192", "24576").stdout:
            break
    limited_slice.write_text("rxe0 hca_object=2")
    said = attempt(as_unit("ladder", "/run/grant", "Slice=few.slice", "SupplementaryGroups=rdma"))[1]
    assert said.endswith("Use TCP: cgroup_limit\n")
    eventually(lambda: all(each["handled"] for each in refusals(service)[earlier:]))
    new = eventually(lambda: refusals(service)[earlier:])
    assert [(each["command"], each["handled"]) for each in new] == [("grant", True)]
    assert ctl("doctor", "--interval", "0").count("verbs_refused") == findings
    assert service.get("/v1/jobs/unit:healthy.service")["refusals"] == 0


def test_perftest_under_8_mib_of_memlock(service):
    command = f"{WRITE_BW} -q 64 -s 1048576"
    with serving(command, lambda: listens(PERFTEST_PORT)):
        assert attempt(as_unit("bw", f"{command} {ADDRESS}", "LimitMEMLOCK=8M"))[0] != 0
    words = (
        "ib_write_bw (pid",
        "ibv_reg_mr of 128 MiB on rxe0",
        "memlock limit was 8 MiB",
        "systemctl edit bw.service",
    )
    assert_all_say(told_of(service, "unit:bw.service"), *words)
    assert_all_say([service.log], *words[1:])
    assert service.metric("rdmad_refusals_total", call="ibv_reg_mr", cause="memlock") >= 1
    (refused,) = refusals(service, "unit:bw.service")
    expected = {"uid": NOBODY, "command": "ib_write_bw", "cgroup": "/system.slice/bw.service", "device": "rxe0"}
    expected |= {"errno": "ENOMEM", "size_bytes": 128 << 20, "limit_value": 8 << 20, "limit_used": 0, "count": 1}
    assert {key: refused[key] for key in expected} == expected
    assert service.get("/v1/incidents?job=unit:bw.service")["items"] == [refused]


def test_the_tour_shows_a_real_run(service):
    (session,) = blocks(ROOT / "docs/first-steps.md", "text")
    steps = [step.splitlines() for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]]
    with serving("ibv_rc_pingpong -g 1 -s 1048576 -n 10", lambda: listens(PERFTEST_PORT)):
        for command, *expected in steps:
            limits = ("LimitMEMLOCK=64K:infinity", "SupplementaryGroups=rdma")
            _, output = attempt(as_unit("train", f"env PATH={PREFIX}/bin:/usr/bin {command}", *limits))
            print(f"$ {command}\n{output}")
            assert shows(output, expected)
            eventually(lambda: refusals(service, "unit:train.service"))


def test_ucx_under_8_mib_of_memlock(service):
    client = as_unit("ucx", f"{UCX} {ADDRESS}", "LimitMEMLOCK=8M")
    with serving(UCX, lambda: listens(UCX_PORT)), subprocess.Popen(client, stdout=subprocess.DEVNULL):
        try:
            eventually(lambda: refusals(service, "unit:ucx.service"))
        finally:
            run("systemctl", "stop", "ucx.service", check=False)  # It tries again for ever.
    words = ("ucx_perftest (pid", "ibv_reg_mr", "memlock limit was 8 MiB", "systemctl edit ucx.service")
    assert_all_say(told_of(service, "unit:ucx.service"), *words)


@pytest.fixture
def limited_slice():
    run("systemctl", "start", "few.slice")
    (CGROUPS / "cgroup.subtree_control").write_text("+rdma")
    (CGROUPS / "few.slice/rdma.max").write_text("rxe0 hca_object=20")
    yield CGROUPS / "few.slice/rdma.max"
    (CGROUPS / "few.slice/rdma.max").write_text("rxe0 hca_handle=max hca_object=max")


def test_perftest_under_a_slices_limit_on_objects_or_handles(service, limited_slice):
    command = f"{WRITE_BW} -q 64 -s 64"
    with serving(command, lambda: listens(PERFTEST_PORT)):
        assert attempt(as_unit("few", f"{command} {ADDRESS}", "Slice=few.slice", "LimitMEMLOCK=infinity"))[0] != 0
    words = (
        "ib_write_bw (pid",
        "ibv_create_qp",
        "/few.slice has the limit hca_object=20, with 20 in use",
        "Raise hca_",
    )
    assert_all_say(told_of(service, "unit:few.service"), *words)
    limited_slice.write_text("rxe0 hca_handle=0")
    assert attempt(as_unit("shut", "ibv_rc_pingpong -g 1", "Slice=few.slice"))[0] != 0
    (refused,) = eventually(lambda: refusals(service, "unit:shut.service"))
    assert (refused["call"], refused["limit"], refused["limit_value"]) == ("ibv_open_device", "hca_handle", 0)


def test_a_program_with_threads_is_one_holder_and_is_named_under_its_slices_limit(service, limited_slice):
    limited_slice.write_text("rxe0 hca_object=4")
    with subprocess.Popen(as_unit("threads", "/run/verbs_user threads", "Slice=few.slice"), stdin=subprocess.PIPE):
        eventually(lambda: [each for each in service.get("/v1/jobs")["items"] if each["qps"] == 2])
        (holder,) = service.get("/v1/holders")["items"]
        assert (holder["job"], holder["qps"]) == ("unit:threads.service", 2)
        assert holder["devices"][0]["cgroup_max"] == {"hca_object": 4}
        assert "verbs_user in unit:threads.service has 4" in ctl("doctor", "--interval", "0")
        assert service.metric("rdmad_job_objects", job_id="unit:threads.service", kind="qp") == 2
    eventually(lambda: service.get("/v1/jobs/unit:threads.service")["state"] == "ended")
    assert service.get("/v1/jobs/unit:threads.service")["peak"]["qps"] == 2


@pytest.mark.parametrize(
    ("command", "call", "limit", "asked"),
    [
        ("ibv_rc_pingpong -g 1 -r 40000", "ibv_create_cq", "max_cqe", 40_001),
        ("/run/verbs_user srq", "ibv_create_srq", "max_srq_wr", 1 << 21),
    ],
)
def test_a_queue_that_is_too_deep(service, command, call, limit, asked):
    value = int(re.search(rf"\s{limit}:\s+(\d+)", run("ibv_devinfo", "-v").stdout)[1])  # It differs by kernel.
    assert attempt(as_unit(limit, command))[0] != 0
    (refused,) = eventually(lambda: refusals(service, f"unit:{limit}.service"))
    assert (refused["call"], refused["limit"], refused["limit_value"]) == (call, limit, value)
    assert f"It asked for {asked}, and" in refused["detail"]


def test_the_memory_that_is_pinned_already_is_told(service):
    assert attempt(as_unit("fills", "/run/verbs_user fills", "LimitMEMLOCK=2560K"))[0] == 0
    (refused,) = eventually(lambda: refusals(service, "unit:fills.service"))
    # Each region of 1 MiB starts inside a page.
    assert (refused["size_bytes"], refused["limit_value"], refused["limit_used"]) == (1 << 20, 2560 << 10, 2056 << 10)


def test_failures_that_show_no_want_are_no_refusals(service):
    assert attempt(as_unit("each", "/run/verbs_user failures"))[0] == 0
    calls = ["ibv_create_cq", "ibv_resize_cq", "ibv_create_qp", "ibv_create_srq"]
    eventually(lambda: [each["call"] for each in refusals(service, "unit:each.service")] == calls)


def test_under_run_a_device_that_the_cgroup_denies_is_named(service):
    Path("/run/run.env").write_text(run(PREFIX / "bin/rdmactl", "run", "--print-env").stdout)
    _, said = attempt(as_unit("denied", "ibv_rc_pingpong -g 1", "EnvironmentFile=/run/run.env", "DevicePolicy=closed"))
    assert "Its cgroup denies it" in said and "DeviceAllow" in said
    assert [each["cause"] for each in refusals(service, "unit:denied.service")] == ["device_denied"]


def test_a_harmless_try_does_not_hide_the_failure_that_follows_it(service):
    assert attempt(as_unit("tries", "/run/verbs_user tries"))[0] == 1
    (refused,) = eventually(lambda: refusals(service, "unit:tries.service"))
    assert (refused["limit"], refused["count"]) == ("max_qp_wr", 1)


# Each has a cgroup of its own, which is gone as soon as it is.
_HUNDRED_JOBS = f"""
ulimit -l 64
for number in $(seq 1001 1100); do
  mkdir -p $1/job_$number
  (echo 0 >$1/job_$number/cgroup.procs; exec setpriv --reuid {NOBODY} ibv_rc_pingpong -g 1 -s 1048576) 2>&1
  rmdir $1/job_$number
done
"""


@pytest.mark.slow
@pytest.mark.timeout(900)  # Linux 5.10 is slow to start a program from a shared folder.
def test_a_hundred_short_jobs_are_all_recorded_beside_a_tight_loop(service):
    def failures_in_the_loop():
        return [(each["command"], each["count"]) for each in refusals(service, "unit:loop.service")]

    def jobs():
        return sorted(each["job"] for each in refusals(service) if each["cgroup"].startswith("/test.slice/"))

    with subprocess.Popen(as_unit("loop", "/run/verbs_user loop 20000", "LimitMEMLOCK=64K")):
        command = ["bash", "-c", _HUNDRED_JOBS, "-", CGROUPS / "test.slice/slurmstepd.scope"]
        said = subprocess.check_output(command, text=True)
    assert said.count("Couldn't register MR") == 100
    eventually(lambda: jobs() == [f"slurm:{number}" for number in range(1001, 1101)])
    eventually(lambda: failures_in_the_loop() == [('a "b"\né\ufffd\x1b[m', 20_000)])
    assert "\x1b" not in ctl("refusals") + service.log


def test_a_user_cannot_pass_for_a_slurm_job(service):
    script = Path("/run/pretend")
    script.write_text(
        "cd /sys/fs/cgroup/system.slice/pretend.service; mkdir -p slurm/slurmstepd.scope/job_106\n"
        "echo 0 >slurm/slurmstepd.scope/job_106/cgroup.procs; exec ibv_rc_pingpong -g 1 -s $1"
    )
    attempt(as_unit("pretend", f"sh {script} 1048576", "Delegate=yes", "LimitMEMLOCK=64K"))
    (refused,) = eventually(lambda: refusals(service, "unit:pretend.service"))
    assert refused["cgroup"].endswith("/job_106")
    with subprocess.Popen(as_unit("pretend", f"sh {script} 64", "Delegate=yes")):
        (holder,) = eventually(lambda: service.get("/v1/holders")["items"])
        run("systemctl", "stop", "pretend.service")
    assert (holder["job"], holder["slurm_job"], holder["cgroup"][-8:]) == ("unit:pretend.service", None, "/job_106")


def probe_runs():
    """Of rdmad-root's kprobes, which are programs of type 2."""
    cgroup = (CGROUPS / "system.slice/rdmad-root.service/cgroup.procs").read_text().split()
    texts = [each.read_text() for pid in cgroup for each in Path(f"/proc/{pid}/fdinfo").iterdir()]
    return sum(int(re.search(r"run_cnt:\s*(\d+)", text)[1]) for text in texts if "prog_type:\t2\n" in text)


def test_no_probe_fires_for_a_post_or_a_poll(service):
    Path("/proc/sys/kernel/bpf_stats_enabled").write_text("1")
    counts = []
    for exchanges in (1, 300):
        command, before = f"ibv_rc_pingpong -g 1 -n {exchanges}", probe_runs()
        with serving(command, lambda: listens(PERFTEST_PORT)):
            run(*command.split(), ADDRESS)
        counts.append(probe_runs() - before)
    Path("/proc/sys/kernel/bpf_stats_enabled").write_text("0")
    assert counts[0] == counts[1] > 0


def test_two_jobs_have_a_quota_each_and_their_memlock_is_raised(service):
    def grant(unit):
        return attempt(as_unit(unit, "/run/grant", "LimitMEMLOCK=64K", "SupplementaryGroups=rdma"))[1]

    assert grant("before") == "Use TCP: memlock\n"
    service.config_path.write_text('[[quota]]\neach = "job"\nconnections = 1\nmemlock = "64MiB"\n')
    run("systemctl", "kill", "--signal=HUP", "rdmad.service")
    eventually(lambda: service.get("/v1/status")["quotas"])
    opening = json.dumps({"method": "io.rdmad.Broker.Open"})
    Path("/run/greedy").write_text(
        f"import socket, sys\ns = socket.socket(socket.AF_UNIX)\ns.connect({service.socket!r})\n"
        f"for _ in 1, 2:\n  s.send(b'{opening}\\0')\n  print(b'quota_count' in s.recv(9999), flush=True)\n"
        "sys.stdin.read()"
    )
    greedy = as_unit("greedy", "/usr/bin/python3 -S /run/greedy", "SupplementaryGroups=rdma")
    with subprocess.Popen(greedy, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert [first.stdout.readline() for _ in range(2)] == ["False\n", "True\n"]
        assert grant("second").startswith("Granted 64/192")
    service.config_path.write_text("")
    run("systemctl", "kill", "--signal=HUP", "rdmad.service")


def test_under_run_a_failure_is_recorded_once_and_a_quota_raises_the_limit(service):
    pingpong = "ibv_rc_pingpong -g 1 -s 1048576 -n 2"
    command = f"{PREFIX}/bin/rdmactl run -- {pingpong} {ADDRESS}"
    limits = ("LimitMEMLOCK=64K", "SupplementaryGroups=rdma")
    Path("/run/run.env").write_text(run(PREFIX / "bin/rdmactl", "run", "--print-env").stdout)
    by_file = (*limits, "EnvironmentFile=/run/run.env")
    assert "rdmad: ibv_reg_mr of 1 MiB" in attempt(as_unit("short", pingpong, *by_file))[1]
    assert attempt(as_unit("saved", "/run/unmodified deep 2000000 1", *by_file, "LimitMEMLOCK=1M"))[0] == 0
    # The kernel's record of the second comes after that of the first.
    (saved,) = eventually(lambda: refusals(service, "unit:saved.service"))
    (short,) = refusals(service, "unit:short.service")
    assert (saved["handled"], short["handled"], short["count"]) == (True, False, 1)
    service.config_path.write_text('[[quota]]\neach = "job"\nmemlock = "64MiB"\n')
    run("systemctl", "kill", "--signal=HUP", "rdmad.service")
    eventually(lambda: service.get("/v1/status")["quotas"])
    with serving(pingpong, lambda: listens(PERFTEST_PORT)):
        status, output = attempt(as_unit("raised", command, *limits))
    assert (status, "rdmad:" in output) == (0, False), output
    service.config_path.write_text("")
    run("systemctl", "kill", "--signal=HUP", "rdmad.service")


def test_only_root_may_report(service):
    call = {"method": "io.rdmad.Broker.ReportFromRoot", "parameters": {"tracing": {"is_on": False, "detail": "lies"}}}
    script = (
        f"import socket\ns = socket.socket(socket.AF_UNIX)\ns.connect({service.socket!r})\n"
        f"s.send(b'{json.dumps(call)}\\0')\nprint(s.recv(999))"
    )
    assert "Forbidden" in run("/usr/bin/python3", "-Sc", script, **as_nobody("rdma")).stdout


CHECKS_MADE = Path("/run/checks-made")
SLURM_SCRIPTS = f"RDMAD_EPILOG_SECONDS=120 PATH={PREFIX}/bin {PREFIX}/share/rdmad/slurm"


def state():
    time.sleep(1)  # Asking with no pause would leave the emulated guest no time for the check.
    return run("sinfo", "--noheader", "--format=%t %E").stdout.strip()


def hook_in(name, lines):
    Path("/run", name).write_text(f"#!/bin/sh\n{lines}\n")
    Path("/run", name).chmod(0o755)


@pytest.fixture(scope="module")
def slurm():
    for name in ("health-check", "epilog", "task-prolog"):
        hook_in(name, "")
    socket.sethostname("n1")
    with Path("/etc/hosts").open("a") as hosts:
        hosts.write("127.0.0.1 n1\n")
    folder = Path("/etc/slurm")
    folder.mkdir(exist_ok=True)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v2\n")
    (folder / "slurm.conf").write_text(
        "ClusterName=test\nSlurmctldHost=n1\nAuthType=auth/none\nCredType=cred/none\nProctrackType=proctrack/cgroup\n"
        "StateSaveLocation=/run/slurm-state\nSlurmdSpoolDir=/run/slurm-spool\nMpiDefault=none\nMessageTimeout=60\n"
        "HealthCheckProgram=/run/health-check\nHealthCheckInterval=30\nEpilog=/run/epilog\nTaskProlog=/run/task-prolog\n"
        "ReturnToService=2\nNodeName=n1\nPartitionName=all Nodes=n1 Default=YES\n"
    )
    drop_in = Path("/etc/systemd/system/slurmd.service.d/test.conf")
    drop_in.parent.mkdir(exist_ok=True)
    drop_in.write_text("[Service]\nLimitMEMLOCK=64K\nDelegate=yes\n")
    run("systemctl", "daemon-reload")
    run("systemd-run", "--unit=controller", "slurmctld", "-D")
    run("systemctl", "start", "slurmd.service")
    eventually(lambda: "idle" in run("sinfo", check=False).stdout)
    yield
    print(run("journalctl", "--unit=slurmd", "--lines=150", "--output=short-monotonic").stdout)
    run("systemctl", "stop", "slurmd.service", "controller.service")


def test_a_slurm_job_dies_of_slurmds_limit_and_is_explained_after_a_restart(service, slurm):
    assert "Jobs that slurmd starts will inherit a memlock limit of 64 KiB" in ctl("doctor", "--interval", "0")
    said = run("srun", f"--uid={NOBODY}", "--chdir=/", "/usr/bin/ibv_rc_pingpong", "-g1", "-s1048576", check=False)
    assert "Couldn't register MR" in said.stderr
    eventually(lambda: refusals(service, "slurm:1"))
    deep = ["/run/unmodified", "deep", "2000000", "1"]
    assert "is elastic" in run("srun", "--chdir=/", PREFIX / "bin/rdmactl", "run", "--", *deep).stderr
    tracer = service.unit_property("MainPID", "rdmad-root.service")
    run("systemctl", "restart", "rdmad.service")
    assert_all_say(told_of(service, "slurm:1"), "memlock limit was 64 KiB", "slurmd.service")
    assert Path("/var/lib/rdmad/history.sqlite3").exists()
    eventually(lambda: service.get("/v1/status")["tracing"] == "on")
    assert service.unit_property("MainPID", "rdmad-root.service") == tracer


@pytest.mark.slow
def test_slurms_hooks_save_a_job_unless_it_declines_and_then_tell_its_owner(service, slurm):
    def batch(*flags):
        flags += (f"--uid={NOBODY}", f"--gid={NOBODY}", "--chdir=/tmp", "--parsable", "--output=job-%j.out")
        job = run("sbatch", *flags, "--wrap=/run/unmodified deep 2000000 1").stdout.strip()
        eventually(lambda: not run("squeue", "--noheader").stdout or time.sleep(1))
        return job, " ".join(Path(f"/tmp/job-{job}.out").read_text().split())

    for name in ("epilog", "task-prolog"):
        hook_in(name, f"{SLURM_SCRIPTS}/{name}")
    # Under slurmd's own limit, both jobs would die of memlock before they made a QP.
    slurmd = int(service.unit_property("MainPID", "slurmd.service"))
    its_limit = resource.prlimit(slurmd, resource.RLIMIT_MEMLOCK, (1 << 20, 1 << 20))
    try:
        saved, (job, declined) = batch()[1], batch("--export=ALL,RDMAD_RUN_OFF=1")
    finally:
        resource.prlimit(slurmd, resource.RLIMIT_MEMLOCK, its_limit)
        for name in ("epilog", "task-prolog"):
            hook_in(name, "")
    assert "is elastic" in saved and "was refused" not in saved
    assert_all_say([declined], "rdmad: this job had trouble with RDMA on n1:", f"slurm:{job}", "ibv_create_qp")


@pytest.mark.slow
def test_slurm_drains_the_node_for_a_lost_device_and_not_for_a_jobs_low_memlock(service, slurm):
    def checks_made():
        return len(CHECKS_MADE.read_text().split())

    job = ["srun", f"--uid={NOBODY}", "--chdir=/", "/usr/bin/ibv_rc_pingpong", "-g1", "-s1048576"]
    assert "Couldn't register MR" in run(*job, check=False).stderr
    eventually(lambda: "verbs_refused" in [each["id"] for each in service.get("/v1/findings")["items"]])
    left_out = service.get("/v1/findings")["left_out"]
    hook_in("health-check", f"{SLURM_SCRIPTS}/health-check 2>&1 | systemd-cat\necho done >>{CHECKS_MADE}")
    CHECKS_MADE.write_text("")
    try:
        eventually(checks_made)
        eventually(lambda: run(PREFIX / "bin/rdmactl", "health", check=False).stdout.startswith("ok"))
        assert (state(), left_out) == ("idle none", [])
        run("rdma", "link", "delete", "rxe0")
        eventually(lambda: state().startswith("drain"))
        assert state() == "drain rdmad: port_lost rxe0: The device has worked in this boot, and is gone."
    finally:
        run("rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "net0", check=False)
    eventually(lambda: state() == "idle none", 200)
    hook_in("health-check", "")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_slurm_keeps_the_node_drained_through_a_reboot_until_its_port_is_back(service, slurm, tmp_path):
    boot_id, another = "/proc/sys/kernel/random/boot_id", Path("/run/boot_id")
    another.write_text("00000000-0000-4000-8000-000000000001\n")
    rail = "ip link add d1 type dummy; ip address add 203.0.113.1/24 dev d1; ip link set d1 up"
    with contextlib.ExitStack() as stack:
        stack.callback(run, PREFIX / "bin/rdmactl", "health", "--clear", "all", check=False)
        run("sh", "-c", f"{rail}; rdma link add rxe1 type rxe netdev d1")
        stack.callback(run, "sh", "-c", "rdma link delete rxe1; ip link delete d1; sleep 2")
        eventually(lambda: [each["usable"] for each in service.get("/v1/devices")["items"]] == [True, True])
        stack.callback(hook_in, "health-check", "")
        hook_in("health-check", f"{SLURM_SCRIPTS}/health-check 2>&1 | systemd-cat\necho done >>{CHECKS_MADE}")
        run("ip", "link", "set", "d1", "down")
        eventually(lambda: state().startswith("drain rdmad: port_lost rxe1/1"))
        run("systemctl", "stop", "rdmad.service", "rdmad.socket", check=False)
        shutil.rmtree("/run/rdmad", ignore_errors=True)
        CHECKS_MADE.write_text("")
        eventually(lambda: len(CHECKS_MADE.read_text().split()) >= 2, 200)
        assert state().startswith("drain"), "with no daemon and no record yet"
        service.add_drop_in("reboot.conf", f"[Service]\nBindReadOnlyPaths={another}:{boot_id}\n")
        stack.callback(run, "sh", "-c", f"rm {DROP_INS}/reboot.conf; systemctl daemon-reload")
        run("sh", "-c", "systemctl daemon-reload && systemctl start rdmad.service")
        eventually(lambda: "has worked before this boot" in state(), 200)
        run("ip", "link", "set", "d1", "up")
        eventually(lambda: state() == "idle none", 200)


@pytest.mark.slow
@pytest.mark.parametrize("modules", [["rdma_rxe"], ["ib_uverbs", "rdma_ucm", "rdma_rxe"]], ids=["driver", "all"])
def test_modules_can_be_reloaded_and_tracing_follows(service, modules):
    def status():
        return service.get("/v1/status")

    run("rdma", "link", "delete", "rxe0")
    run("rmmod", *reversed(modules))
    if "ib_uverbs" in modules:
        eventually(lambda: status()["tracing_detail"] == "the module ib_uverbs is not loaded")
    for name in modules:
        run("insmod", f"/modules/{name}.ko")
    run("rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "net0")
    for name in ("uverbs0", "rdma_cm"):
        Path("/dev/infiniband", name).chmod(0o666)
    eventually(lambda: status()["tracing"] == "on" or time.sleep(1))
    eventually(lambda: any(each["usable"] for each in service.get("/v1/devices")["items"]))
    assert attempt(as_unit(modules[0], "ibv_rc_pingpong -g 1 -r 40000"))[0] != 0
    (refused,) = eventually(lambda: refusals(service, f"unit:{modules[0]}.service"))
    assert (refused["call"], refused["limit"]) == ("ibv_create_cq", "max_cqe")


def test_rdmad_root_can_read_the_kernels_log(service):
    pid = service.unit_property("MainPID", "rdmad-root.service")
    assert "/dev/kmsg" in [str(each.readlink()) for each in Path(f"/proc/{pid}/fd").iterdir()]
    assert "cannot be read any more" not in service.log


@contextlib.contextmanager
def root_with(service, setting="", edit=None):
    """rdmad-root with this setting in its unit, or with one line of the installed tracer changed."""
    (source,) = PREFIX.glob("**/rdmad/root/tracer.py")
    before = source.read_text()
    ROOT_DROP_IN.parent.mkdir(exist_ok=True)
    ROOT_DROP_IN.write_text(f"[Service]\n{setting}\n")
    if edit:
        assert edit[0] in before
        source.write_text(before.replace(*edit))
    try:
        run("systemctl", "daemon-reload")
        run("systemctl", "restart", "rdmad-root.service")
        yield
    finally:
        source.write_text(before)
        ROOT_DROP_IN.unlink()


def tracing_finding(service):
    found = service.get("/v1/findings?scope=node")["items"]
    return next((each["evidence"] for each in found if each["id"] == "tracing_off"), "")


def test_with_no_probe_on_an_inner_function_a_regions_memlock_is_still_named(service):
    with root_with(service, edit=('"ib_umem_get"', '"absent"')):
        eventually(lambda: "Tracing does not see: how much memory a queue needed" in tracing_finding(service))
        assert attempt(as_unit("outer", "/run/verbs_user fills", "LimitMEMLOCK=2560K"))[0] == 0
        (refused,) = eventually(lambda: refusals(service, "unit:outer.service"))
        assert (refused["cause"], refused["size_bytes"], refused["limit_used"]) == ("memlock", 1 << 20, 2056 << 10)
        assert "Tracing does not see: how much" in ctl("doctor", "--job", "unit:outer.service")


def test_the_canary_notices_a_main_probe_that_never_fires(service):
    with root_with(service, edit=('"ib_uverbs_ioctl"', '"ib_uverbs_write"')):
        eventually(lambda: "the record of a test call did not arrive" in tracing_finding(service))
        status = service.get("/v1/status")
        assert (status["tracing"], len(status["tracing_gaps"]), service.metric("rdmad_tracing")) == ("off", 1, 0)


def test_the_canary_notices_a_record_that_is_wrong(service):
    with root_with(service, edit=("{major}:{minor}", "{minor}:{major}")):
        eventually(lambda: "the device of a failed call, which was wrong" in tracing_finding(service))


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"edit": ('"trace.bpf.o"', '"absent.o"')}, "without its BPF program"),
        ({"setting": "CapabilityBoundingSet="}, "lacks the capabilities"),
    ],
)
def test_without_the_program_or_the_privilege_status_says_why(service, how, why):
    with root_with(service, **how):
        eventually(lambda: why in service.get("/v1/status")["tracing_detail"])
        assert "tracing off: " in ctl("status")
        assert run("/run/grant").stdout.startswith("Granted")
