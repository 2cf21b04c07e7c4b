"""One deb in the oldest and the newest Debian, and beside the newest Slurm. Each system is a chroot in the guest."""

import contextlib
import os
import socket
import time
from pathlib import Path

import pytest

from tests.deploy.built import debian
from tests.support.daemon import eventually
from tests.systemd.programs import ADDRESS, as_unit, attempt, listens, serving
from tests.systemd.service import NOBODY, Service, run

pytestmark = pytest.mark.timeout(900)

PINGPONG, PINGPONG_PORT = "ibv_rc_pingpong -g 1 -n 10 -s 1048576", 18515
SCRIPTS = "/usr/share/rdmad/slurm"
SLURM_CONF = f"""
ClusterName=test
SlurmctldHost=n1
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/cgroup
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
MpiDefault=none
MessageTimeout=60
HealthCheckProgram={SCRIPTS}/health-check
HealthCheckInterval=30
Epilog=/opt/epilog
ReturnToService=2
NodeName=n1
PartitionName=all Nodes=n1 Default=YES
"""


class System(contextlib.ExitStack):
    """With rdmad running in it, on the guest's devices and its systemd."""

    def __init__(self, suite):
        super().__init__()
        self.root, self.service = Path("/tmp", suite, "root"), Service()
        upper, work = self.root.with_name("upper"), self.root.with_name("work")
        run("mkdir", "-p", self.root, upper, work)
        run(
            "mount", "-t", "overlay", "-o", f"lowerdir={debian(suite)},upperdir={upper},workdir={work}", "os", self.root
        )
        for name in ("proc", "sys", "dev", "run"):
            run("mount", "--rbind", f"/{name}", self.root / name)
        Path("/dev/infiniband/uverbs0").chmod(0o666)

    def start(self, program, *arguments):
        flags = ("--collect", f"--unit=its-{program}", "--property=Delegate=yes", "--property=LimitMEMLOCK=infinity")
        run("systemd-run", *flags, "chroot", self.root, program, *arguments)
        self.callback(run, "systemctl", "stop", f"its-{program}", check=False)

    def run(self, *command, **options):
        return run("chroot", self.root, *command, **options)

    def is_tracing(self):
        with contextlib.suppress(OSError, AssertionError):
            return self.service.get("/v1/status")["tracing"] == "on"
        return time.sleep(1)


@pytest.fixture(scope="module")
def system(request, pytestconfig):
    if not pytestconfig.getoption("in_guest"):
        pytest.skip("it runs only in the guest: make test-deploy")
    # For `systemd-run --wait`, and for Slurm.
    run("systemd-sysusers", "--inline", "u messagebus -")
    run("systemctl", "start", "dbus.service")
    with System(request.param) as system:
        system.start("rdmad")
        system.start("rdmad-root")
        eventually(system.is_tracing, 300)
        yield system


@pytest.fixture(autouse=True)
def as_on_a_node(no_stray_daemon, monkeypatch):
    monkeypatch.delenv("RDMAD_SOCKET")
    monkeypatch.setenv("PATH", os.defpath + ":/usr/sbin")
    yield
    print(run("journalctl", "--unit=its-*", "--lines=80", "--output=short-monotonic").stdout)


@pytest.mark.parametrize("system", ["bullseye", "trixie"], indirect=True)
def test_it_traces_a_refusal_and_saves_the_program(system):
    def train(command):
        command = f"chroot --userspec={NOBODY} {system.root} {command} {ADDRESS}"
        return attempt(as_unit("train", command, "User=0", "LimitMEMLOCK=64K:infinity"))

    assert "Couldn't register MR" in train(PINGPONG)[1]
    (refusal,) = eventually(lambda: system.service.get("/v1/refusals?job=unit:train.service")["items"])
    assert refusal["cause"] == "memlock" and "limit was 64 KiB" in refusal["detail"]
    assert system.service.get("/v1/status")["tracing_gaps"] == []
    saved = f"rdmactl run --max-depth 64 -- {PINGPONG} -r 40000"  # Its CQ is too large as well.
    with serving(f"chroot {system.root} {saved}", lambda: listens(PINGPONG_PORT)):
        status, said = train(saved)
    assert status == 0 and "is elastic" in said and "10 iters" in said, said


@pytest.fixture(scope="module")
def slurm(system):
    socket.sethostname("n1")
    files = {
        "etc/hosts": "127.0.0.1 localhost n1\n",
        "etc/slurm/slurm.conf": f"{SLURM_CONF}TaskProlog={SCRIPTS}/task-prolog\n",
        "etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v2\n",
        "etc/slurm/plugstack.conf": "required /opt/container.so /usr/lib/rdmad /usr/share/rdmad\n",
        # Python is slow to start under emulation.
        "opt/epilog": f"#!/bin/sh\nRDMAD_EPILOG_SECONDS=200 exec {SCRIPTS}/epilog\n",
    }
    for name, text in files.items():
        (system.root / name).write_text(text)
    (system.root / "opt/epilog").chmod(0o755)
    system.start("slurmctld", "-D")
    system.start("slurmd", "-D")
    eventually(lambda: state(system) == "idle none", 200)
    assert system.run("sinfo", "--version").stdout.split()[-1] >= "26.05"
    return system


def state(slurm):
    time.sleep(2)  # Asking with no pause would leave the emulated guest no time for the check.
    return slurm.run("sinfo", "--noheader", "--format=%t %E", check=False).stdout.strip()


def preloaded(slurm, *variables):
    """The status of a task, and all that it says. It prints its LD_PRELOAD."""
    done = slurm.run("env", *variables, "srun", "--quiet", "--chdir=/", "sh", "-c", 'echo "$LD_PRELOAD"', check=False)
    return done.returncode, (done.stdout + done.stderr).strip()


@pytest.mark.parametrize("system", ["sid"], indirect=True)
class TestSlurm:
    def test_the_epilog_tells_a_job_that_names_no_file_for_its_errors(self, slurm):
        wrap = f"--wrap=ulimit -l 64; {PINGPONG} {ADDRESS}"
        job = slurm.run(
            "sbatch", f"--uid={NOBODY}", f"--gid={NOBODY}", "--chdir=/tmp", "--parsable", wrap
        ).stdout.strip()
        eventually(lambda: not slurm.run("squeue", "--noheader").stdout or time.sleep(1), 300)
        said = " ".join((slurm.root / f"tmp/slurm-{job}.out").read_text().split())
        assert "rdmad: this job had trouble with RDMA on n1:" in said and "memlock limit was 64 KiB" in said

    def test_the_health_check_drains_and_resumes(self, slurm):
        run("rdma", "link", "delete", "rxe0")
        try:
            eventually(lambda: state(slurm).startswith("drain rdmad: port_lost rxe0"), 200)
        finally:
            run("rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "net0")
        eventually(lambda: state(slurm) == "idle none", 300)

    def test_the_task_prolog_serves_a_plain_task_and_cannot_one_in_a_container(self, slurm):
        (slurm.root / "opt/epilog").write_text("#!/bin/sh\n")  # Each job would wait for the last one's.
        assert preloaded(slurm)[1].endswith("/rdmad/librdmad-run.so")
        assert preloaded(slurm, "RDMAD_RUN_OFF=1") == (0, "")
        assert preloaded(slurm, "IN_CONTAINER=1")[0] != 0

    def test_the_plugin_serves_a_plain_task_and_leaves_one_in_a_container_alone(self, slurm):
        (slurm.root / "etc/slurm/slurm.conf").write_text(SLURM_CONF)
        with (slurm.root / "etc/slurm/plugstack.conf").open("a") as plugins:
            plugins.write("optional /opt/rdmad.so\n")
        slurm.run("scontrol", "reconfigure")
        ours = "/usr/lib/rdmad/librdmad-run.so"
        eventually(lambda: preloaded(slurm) == (0, ours))
        assert preloaded(slurm, "LD_PRELOAD=libm.so.6") == (0, f"libm.so.6:{ours}")
        assert preloaded(slurm, f"LD_PRELOAD={ours}") == (0, ours)
        assert preloaded(slurm, "RDMAD_RUN_OFF=1") == (0, "")
        assert preloaded(slurm, "IN_CONTAINER=1") == (0, "")
        assert preloaded(slurm, "IN_CONTAINER=1", f"LD_PRELOAD={ours}:libm.so.6") == (0, "libm.so.6")
