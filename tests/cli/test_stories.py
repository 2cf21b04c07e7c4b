"""Stories as a user meets them: on the simulator, on a tree with mlx5's counters, and through a remote shell."""

import json
import os
import re
import shlex
import sys
import time
from pathlib import Path
from typing import get_args

import pytest

from rdmad.cli.doctor import nodes
from rdmad.protocol.devices import RefusalCause
from rdmad.protocol.stories import unquoted
from tests.support import forked
from tests.support.daemon import BIN, device
from tests.support.health import GPU, write_adapter, write_bridge, write_function
from tests.support.sysfs import write_tree

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root may report what the kernel has seen")


def test_the_simulator_makes_each_kind_and_the_story_leads_with_it(start_daemon):
    daemon = start_daemon(device())
    for number, cause in enumerate(get_args(RefusalCause)):
        daemon.ctl("sim", "refuse", "sim0", "--cause", cause, "--cgroup", f"/slurm/job_{number}")
        verdict, _, fix, gap, *rest = daemon.ctl("doctor", "--job", str(number)).stdout.splitlines()
        assert re.fullmatch(rf"failed: Job slurm:{number} failed. The (likely )?first cause is {cause}.", verdict)
        assert fix.startswith("  Fix: ") and not gap and "(simulated)" in "".join(rest) and "Unseen" in rest
    daemon.ctl("sim", "port-down", "sim0")
    kinds = {each["kind"] for each in daemon.get("/v1/incidents")["items"]}
    assert kinds == {"refused", "setup_failed", "transfer_failed", "node"}
    assert daemon.metric("rdmad_incidents_total", kind="transfer_failed", cause="peer_unreachable") == 1
    assert re.search(r"incident .*reason='no_route'", daemon.log)
    assert daemon.get("/v1/refusals")["total"] == 3


class Host:
    """A daemon on a made-up tree, with the test in rdmad-root's place."""

    def __init__(self, start_daemon, root):
        self._root, self._counters = (
            root,
            dict.fromkeys(["req_cqe_error", "req_cqe_flush_error", "local_ack_timeout_err"], 0),
        )
        self.rise(req_transport_retries_exceeded=0)
        self.daemon = start_daemon("", "--sysfs", root, simulate=False)
        self._line = self.daemon.varlink()

    def rise(self, **counters):
        self._counters |= counters
        write_tree(self._root / "class/infiniband/a/ports/1/hw_counters", self._counters)

    def report(self, job, *steps, pid=None, cgroup=None):
        who = {"pid": pid or (1 << 22) + job, "uid": 7, "command": "train", "device": "a"}
        who["vouched_cgroups"] = [cgroup or f"/slurm/job_{job}"]
        traces = [who | {"time": time.time()} | each for each in steps]
        self._line.call("ReportFromRoot", tracing={"is_on": True, "detail": ""}, traces=traces)

    def story(self, job):
        time.sleep(0.06)  # The counters are not read more often.
        return self.daemon.get(f"/v1/jobs/{job}/story")


OPEN, FAILED = {"call": "ibv_open_device"}, {"call": "exit", "wait_status": 256}
CONNECT = {"call": "ibv_modify_qp", "path": {"port": 1, "peer_lid": 9}}


@pytest.fixture
def host(start_daemon, tmp_path):
    way = ("00:01.0", "01:00.0")
    write_adapter(tmp_path, "a", *way, "02:00.0", "03:00.0")
    write_function(tmp_path, *way, "02:01.0", "04:00.0", **GPU)
    for bridge in ("02:00.0", "02:01.0"):
        write_bridge(tmp_path, *way, bridge, acs_control=0x1D)
    return Host(start_daemon, tmp_path)


@needs_root
@pytest.mark.parametrize(
    ("counters", "expected"),
    [
        ({"req_transport_retries_exceeded": 1, "req_cqe_error": 9}, ("peer_unreachable", True)),
        ({"req_cqe_error": 9, "req_cqe_flush_error": 8, "local_ack_timeout_err": 7}, ("peer_unreachable", False)),
        ({"req_cqe_error": 9, "req_cqe_flush_error": 9, "local_ack_timeout_err": 7}, None),
    ],
)
def test_mlx5s_counters_are_read_when_a_job_ends(host, counters, expected):
    host.report(1, OPEN, CONNECT)
    host.rise(**counters)
    host.report(1, FAILED)
    first = host.story(1)["first_incident"]
    assert (first and (first["cause"], first["certain"])) == expected and (not first or first["peer"] == "LID 9")


@needs_root
def test_a_local_protection_error_points_to_acs_whose_fix_covers_every_bridge(host):
    host.report(1, OPEN, CONNECT, CONNECT | {"call": "ibv_poll_cq", "status": 4}, FAILED)
    story = host.story(1)
    assert "local protection error" in story["detail"] and "acs_enabled" in story["fix"]
    assert re.findall(r"-s 0000:(\S+)", story["fix"]) == ["02:00.0", "02:01.0"]
    (finding,) = [each for each in host.daemon.get("/v1/findings")["items"] if each["id"] == "acs_enabled"]
    assert "can die of a local protection error" in finding["evidence"]


@needs_root
def test_a_unit_that_is_started_again_is_told_of_by_its_last_trouble(host):
    def at(seconds_ago, *steps):
        host.report(1, *(each | {"time": time.time() - seconds_ago} for each in steps), pid=(1 << 22) + seconds_ago)

    at(900, OPEN, {"call": "ibv_reg_mr", "errno": "EFAULT"}, FAILED)
    at(600, OPEN, CONNECT, CONNECT | {"call": "ibv_poll_cq", "status": 13}, FAILED)
    at(300, OPEN, CONNECT)
    story = host.story(1)
    assert (story["first_incident"]["cause"], story["incidents_left_out"]) == ("peer_not_ready", 1)
    assert story["started_again"] == pytest.approx(time.time() - 300, abs=60)


@needs_root
def test_a_pattern_of_pods_is_one_job(host):
    for number, name in enumerate(["ml/train-0", "ml/train-1", "ml/serve-0"]):
        steps = (each | {"pod_name": name} for each in (OPEN, CONNECT, {"call": "ibv_reg_mr", "errno": "EFAULT"}))
        host.report(number, *steps, cgroup=f"/kubepods/pod1234567{number}-1234-1234-1234-123456789abc")
    story = json.loads(host.daemon.ctl("doctor", "--job", "quoted:ml/train-%2A", "--json").stdout)
    assert ([each["name"] for each in story["jobs"]], len(story["incidents"])) == (["ml/train-0", "ml/train-1"], 2)
    assert json.loads(host.daemon.ctl("incidents", "--job", "ml/train-*", "--json").stdout)["total"] == 2


@needs_root
def test_a_job_with_no_trouble_is_never_called_ok(host):
    host.report(1, OPEN, CONNECT, {"call": "exit", "wait_status": 0})
    said = [host.daemon.ctl("doctor", "--job", "1", *flags).stdout for flags in ([], ["--json"])]
    assert not re.search(r"\bok\b|\b0 QPs", "".join(said)) and json.loads(said[1])["verdict"] == "nothing_seen"


def across(job, nodeset, via, *flags):
    return forked.run("rdmactl", "doctor", "--job", job, "--nodes", nodeset, "--via", via, *flags)


def test_two_daemons_a_node_that_does_not_answer_and_one_that_talks_nonsense(start_daemon, tmp_path):
    for name in ("n1", "n2"):
        (tmp_path / name).symlink_to((daemon := start_daemon(device())).socket)
    daemon.ctl("sim", "refuse", "sim0", "--cause", "port_down")
    script = (
        'echo "Welcome"; case $0 in n4) exec yes ;; n5) echo \'{"verdict": 1}\'; exit ;; esac; '
        f'PATH={BIN} RDMAD_SOCKET={tmp_path}/$0 exec "$@"'
    )
    via = shlex.join(["sh", "-c", f'[ $0 != n3 ] || {{ printf "no \\033route" >&2; exit 255; }}; {script}', "{node}"])
    found = json.loads(across("106", "n[1-5]", via, "--json").stdout)
    assert (found["verdict"], found["culprit"]) == ("failed", "n2")
    assert [each["verdict"] for each in found["nodes"]] == ["nothing_seen", "failed", "no_answer", "unknown", "unknown"]
    said = across("106", "n[2-3]", via).stdout
    assert said.startswith("failed: Job 106: the node at fault is n2.\n") and r"n3 no_answer: no \x1broute" in said


@pytest.mark.parametrize("shell", [[], ["sh", "-c", 'eval "$*"', "sh"]], ids=["as srun", "as ssh"])
@pytest.mark.parametrize("job", ["slurm:1", "$(echo x); 'a' *", "-x", "unit:a\\x2db.service", "quoted:%41"])
def test_a_jobs_id_stays_text(tmp_path, monkeypatch, shell, job):
    (fake := tmp_path / "rdmactl").write_text(
        f"#!{sys.executable}\nimport json, sys\nprint(json.dumps({{'error': sys.argv[3]}}))"
    )
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (answer,) = nodes.gather(["n1"], shlex.join(["env", "NODE={node}", *shell]), job).values()
    assert unquoted(answer.detail) == job


@pytest.mark.parametrize("nodeset", ["n[1-999999999]", "a[1-99]b[1-99]", "n[1-", "", "a;b", "-oProxyCommand=x"])
def test_a_bad_node_set_is_refused_at_once(nodeset):
    done = across("1", nodeset, "false {node}")
    assert (done.returncode, "--nodes" in done.stderr) == (2, True), done.stderr


def test_the_metrics_have_a_jobs_first_incident_and_a_quotas_use(start_daemon):
    daemon = start_daemon(device() + '[[quota]]\nholder = "a"\nconnections = 4')
    daemon.open(holder="a")
    for _ in range(2):
        daemon.fault("sim0", "refuse", cause="no_route")
    first = daemon.get("/v1/incidents")["items"][0]["first_time"]
    assert daemon.metric("rdmad_job_incident_timestamp_seconds", job_id="slurm:106", cause="no_route") == first
    assert daemon.metric("rdmad_quota_used_ratio", quota="holder a", resource="connections") == 0.25


@needs_root
def test_a_job_that_goes_on_after_a_refusal_has_not_failed_and_a_later_pid_changes_nothing(host):
    refused = {"call": "ibv_reg_mr", "errno": "ENOMEM"}
    host.report(1, OPEN, refused, CONNECT, {"call": "exit", "wait_status": 0})
    host.report(2, *(each | {"time": time.time() - 900} for each in (OPEN, refused | {"errno": "EFAULT"}, FAILED)))
    host.report(3, OPEN, CONNECT, {"call": "exit", "wait_status": 0}, pid=(1 << 22) + 2)
    assert [host.story(job)["verdict"] for job in (1, 2, 3)] == ["suspect", "failed", "nothing_seen"]


@needs_root
def test_a_user_of_a_shared_unit_is_not_shown_anothers_process(host):
    host.report(1, OPEN, CONNECT, {"call": "exit", "wait_status": 11, "command": "secret"})
    host.report(1, OPEN | {"uid": 65534}, pid=1 << 23)
    Path(host.daemon.folder).chmod(0o755)
    for command in (["doctor", "--job", "1", "--json"], ["jobs", "--ended", "--json"]):
        said = forked.run("rdmactl", *command, user=forked.User(65534)).stdout
        assert "slurm:1" in said and "SIGSEGV" not in said


def test_a_nodes_clock_is_read_as_its_answer_comes_and_not_as_its_shell_ends(start_daemon, monkeypatch):
    start_daemon(device()).fault("sim0", "refuse")
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    (told,) = nodes.gather(["n1"], """sh -c '"$@" | tr -d " "; sleep 3' {node}""", "106").values()
    assert told.story.time - told.ahead_seconds < time.time() - 2.5


@needs_root
def test_a_job_is_not_blamed_for_what_befell_another_user_under_its_id(host):
    then = {"time": time.time() - 7200}
    host.report(1, *(each | then for each in (OPEN, CONNECT, {"call": "ibv_reg_mr", "errno": "ENOMEM"}, FAILED)))
    assert host.story(1)["verdict"] == "failed"
    host.report(1, OPEN | {"uid": 8}, {"call": "exit", "wait_status": 0, "uid": 8}, pid=1 << 23)
    story = host.story(1)
    assert (story["verdict"], story["incidents"], story["peers"]) == ("nothing_seen", [], [])
    assert host.daemon.get("/v1/incidents?job=1")["total"] == 1
