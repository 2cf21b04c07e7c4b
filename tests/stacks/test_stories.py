"""The stories of other people's programs, under the installed services and with no preload library."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.stacks.commands import open_mpi, program
from tests.support import links
from tests.support.daemon import eventually
from tests.support.unmodified import finish, running, succeed
from tests.systemd.conftest import installed, service  # noqa: F401
from tests.systemd.programs import ADDRESS, CGROUPS, UCX, listens, serving

pytestmark = pytest.mark.usefixtures("tracing")


@pytest.fixture
def tracing(service):  # noqa: F811
    eventually(lambda: service.get("/v1/status")["tracing"] == "on" and links.usable(service, "rxe0"))


@pytest.fixture
def story(service):  # noqa: F811
    def told(name):
        time.sleep(1)  # For the last records.
        print(finish("/opt/rdmad/bin/rdmactl", "doctor", "--job", name).stdout)
        return service.get(f"/v1/jobs/{name}/story")

    return told


def in_job(number, *command):
    (folder := CGROUPS / f"slurm/job_{number}").mkdir(parents=True, exist_ok=True)
    return ["sh", "-c", f'echo $$ >{folder}/cgroup.procs && exec "$@"', "sh", *command]


@contextlib.contextmanager
def link_down():
    links.set_state("down")
    try:
        yield
    finally:
        links.set_state("up")


@pytest.fixture
def renewed_device():
    yield
    links.delete("rxe0")
    links.add("rxe0")


@contextlib.contextmanager
def mooncake(number, rounds):
    """The peer is a job of its own, as a store is."""
    with running(*in_job(number + 1, *program("mooncake", ADDRESS))) as peer:
        command = in_job(number, *program("mooncake", ADDRESS, rounds, *peer.stdout.readline().split()))
        with running(*command) as client:
            assert client.stdout.readline() == "checked\n"
            yield client, peer


def test_healthy_runs_give_no_incident_at_teardown_either(service, story):  # noqa: F811
    succeed(*in_job(1, *open_mpi(3)))
    with mooncake(2, 3) as (client, peer):
        for each in (client, peer):
            each.communicate()
            assert each.returncode == 0

    def rping_listens():
        return "LISTEN" in succeed("rdma", "resource", "show", "cm_id").stdout

    for number, (server, is_ready, client) in enumerate(
        [
            ("ib_write_bw -F -x 1 -n 50", lambda: listens(18515), f"ib_write_bw -F -x 1 -n 50 {ADDRESS}"),
            ("ib_send_bw -F -R -n 50", rping_listens, f"ib_send_bw -F -R -n 50 {ADDRESS}"),
            (f"rping -s -a {ADDRESS} -C 3", rping_listens, f"rping -c -a {ADDRESS} -C 3"),
            (UCX, lambda: listens(13337), f"{UCX} {ADDRESS}"),
        ],
        4,
    ):
        with serving(server, is_ready) as process:
            succeed(*in_job(number, *client.split()))
            process.wait()
    time.sleep(12)  # Two surveys.
    assert service.get("/v1/incidents")["items"] == []
    for told in (service.get(f"/v1/jobs/slurm:{number}/story") for number in range(1, 8)):
        assert told["verdict"] == "nothing_seen" and told["peers"]


def test_open_mpi_with_a_rank_killed(story):
    with running(*in_job(10, *open_mpi(10_000))) as job:
        os.kill(pid := int(job.stdout.readline().split()[-1]), signal.SIGKILL)
        job.communicate()
    told = story("slurm:10")
    assert (told["first_exit"]["pid"], told["first_incident"]) == (pid, None)
    assert told["detail"].endswith("was killed by SIGKILL, before anything was seen to fail in RDMA.")


def test_mooncake_with_its_peer_killed(story):
    with mooncake(20, 10_000) as (client, peer):
        peer.kill()
        client.communicate()
    told = story("slurm:20")
    assert (client.returncode, told["verdict"], told["first_incident"]["cause"]) == (1, "failed", "peer_unreachable")
    assert story("slurm:21")["first_exit"]["signal"] == "SIGKILL"


def test_open_mpi_with_its_link_dropped(story, renewed_device):
    with running(*in_job(30, *open_mpi(10_000))) as job:
        job.stdout.readline()
        with link_down():
            try:
                job.communicate(timeout=60)
            except subprocess.TimeoutExpired:
                Path(CGROUPS, "slurm/job_30/cgroup.kill").write_text("1")
    told = story("slurm:30")
    assert (told["verdict"], told["first_incident"]["cause"]) == ("failed", "port_down")


def test_mooncake_with_its_link_dropped(story, renewed_device):
    with mooncake(40, 10_000) as (client, _), link_down():
        client.communicate()
    told = story("slurm:40")
    assert (client.returncode, told["verdict"], told["first_incident"]["cause"]) == (1, "failed", "port_down")
