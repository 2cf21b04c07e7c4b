"""Jobs and refusals as an operator meets them, on the simulator."""

import json
import subprocess
import sys

import pytest

from rdmad.diagnosis.checks.memlock import LAUNCHER_FIXES
from rdmad.host import launchers, pods
from rdmad.host.process import Facts
from tests.support.daemon import BIN, device, environment, eventually

POD = "12345678-1234-1234-1234-123456789abc"


def test_a_refusal_reaches_every_front_and_outlives_a_kill(start_daemon, tmp_path):
    daemon = start_daemon(device(), "--history-dir", tmp_path)
    events = daemon.varlink()
    events.send("Subscribe", {"all": True}, more=True)
    events.receive()
    daemon.ctl("sim", "refuse", "sim0", "--count", "3")
    event = events.receive()["parameters"]["event"]
    assert (event["kind"], event["job"], event["reason"]) == ("refusal", "slurm:106", "memlock")
    assert "slurmd.service" in daemon.log
    assert daemon.metric("rdmad_refusals_total", call="ibv_reg_mr", cause="memlock") == 3
    (job,) = daemon.get("/v1/jobs?state=ended")["items"]
    assert (job["id"], job["refusals"], job["peak"]["pinned_bytes"]) == ("slurm:106", 3, 6 << 20)
    eventually(lambda: any(b"slurmd.service" in path.read_bytes() for path in tmp_path.iterdir()))
    daemon.kill()
    daemon.start()
    for command in (["refusals"], ["refusals", "--job", "106"], ["doctor"], ["doctor", "--job", "slurm:106"]):
        said = daemon.ctl(*command).stdout
        words = (
            "(simulated)",
            "ibv_reg_mr of 128 MiB",
            "limit was 8 MiB, with 6 MiB in use",
            "3 times",
            "slurmd.service",
        )
        assert all(word in said for word in words), said
    assert "slurm:106" in daemon.ctl("jobs", "--ended").stdout
    assert daemon.get("/v1/refusals?job=slurm:7")["items"] == []
    unknown = daemon.ctl("doctor", "--job", "slurm:7", check=False)
    assert (unknown.returncode, "no job slurm:7" in unknown.stderr) == (2, True)


def test_quotas_that_may_not_do_what_was_meant_are_shown(start_daemon):
    daemon = start_daemon(
        '[[quota]]\ncgroup = "/slurm/job_*"\nbytes = "1GiB"\n'
        '[[quota]]\ncgroup = "/absent.slice"\nhca_object = 20\n'
        '[[quota]]\neach = "job"\nmemlock = "64 gib"\n'
    )
    words = ["no cgroup /slurm/job_*", "not a pattern", "no cgroup /absent.slice"]
    assert all(word in daemon.log for word in words)
    words.append("rdmad-root is not running")
    status, doctor = daemon.ctl("status").stdout, daemon.ctl("doctor").stdout
    assert all(word in status and word in doctor for word in words)
    assert "hca_object=20" in status and "memlock 64 GiB" in status


def test_a_daemon_in_a_pid_namespace_of_its_own_says_so(start_daemon):
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("it needs the right to make a PID namespace")
    daemon = start_daemon('devices.exclude = ["*"]', simulate=False, prefix=unshare)
    assert "PID namespace" in daemon.log and "PID namespace" in daemon.ctl("status").stdout
    assert "pid_namespace" in daemon.ctl("doctor").stdout


_HAS_AN_ODD_NAME = """
import sys
from tests.support.daemon import Varlink
open("/proc/self/comm", "wb").write(b"caf\\xe9 \\xe6\\x97\\xa5")
print(Varlink(sys.argv[1]).call("Open")["id"], flush=True)
sys.stdin.read()
"""


def test_a_terminal_that_lacks_a_names_letters_gets_escapes(start_daemon):
    daemon = start_daemon()
    with subprocess.Popen([sys.executable, "-c", _HAS_AN_ODD_NAME, daemon.socket], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        for command in ("holders", "top"):
            said = subprocess.check_output([BIN / "rdmactl", command], env=environment(PYTHONIOENCODING="latin-1"))
            assert rb"caf\ufffd \u65e5" in said


def test_a_pod_is_named_as_the_kubelet_names_its_log_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(pods, "LOG_FOLDER", tmp_path)
    for name in (f"ml_trainer-0_{POD}", "other"):
        (tmp_path / name).mkdir()
    assert pods.pod_names() == {POD: "ml/trainer-0"}


@pytest.mark.parametrize(
    ("processes", "files", "expected"),
    [
        ({"slurmd": (0, 65536), "crio": (1000, 65536)}, {}, {"slurmd": 65536}),
        ({"dockerd": (0, None), "containerd": (0, 65536)}, {}, {"dockerd": 65536}),
        (
            {"dockerd": (0, None), "containerd": (0, 65536), "kubelet": (0, None)},
            {"daemon.json": json.dumps({"default-ulimits": {"memlock": {"Name": "memlock", "Soft": -1, "Hard": -1}}})},
            {"dockerd": None, "containerd": 65536},
        ),
        ({"crio": (0, None)}, {"crio.conf": '[crio.runtime]\ndefault_ulimits = ["memlock=4096:8192"]'}, {"crio": 4096}),
    ],
)
def test_the_limit_that_a_launcher_hands_down(tmp_path, monkeypatch, processes, files, expected):
    names = dict(enumerate(processes))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(launchers, "DOCKER_CONFIG", tmp_path / "daemon.json")
    monkeypatch.setattr(launchers, "CRIO_FOLDER", tmp_path)
    monkeypatch.setattr(launchers.sysfs, "names_in", lambda _: list(map(str, names)))
    monkeypatch.setattr(launchers.sysfs, "read", lambda path: names[int(path.split("/")[2])])
    facts = {pid: Facts(name, processes[name][1], uid=processes[name][0]) for pid, name in names.items()}
    monkeypatch.setattr(launchers.process, "read_facts", facts.get)
    assert dict(launchers.running(LAUNCHER_FIXES)) == expected


def test_ignored_refusals_make_room_for_others(start_daemon):
    daemon = start_daemon(device())
    for number in range(22):
        daemon.fault("sim0", "refuse", cgroup=f"/slurm/job_{number}")

    def shown(*flags):
        findings = json.loads(daemon.ctl("doctor", "--json", *flags).stdout)["findings"]
        return {each["subject"] for each in findings if each["id"] == "verbs_refused"}

    assert shown() == {f"slurm:{number}" for number in range(2, 22)}
    assert shown("--ignore", "verbs_refused:slurm:21") == {f"slurm:{number}" for number in range(1, 21)}
