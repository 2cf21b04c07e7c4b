"""What a release's users have stored opens whole."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.daemon import device, environment, eventually
from tests.support.sysfs import write_device

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_its_books(start_daemon, any_release, stop):
    daemon = start_daemon(device(ports=2) + device("down", "rxe"), code=any_release)
    socket = daemon.varlink()
    daemon.fault("sim0", "fail_create")
    daemon.open(device="sim0", holder="web", peer="127.0.0.1")
    daemon.open(device="absent")
    socket.call("Open", will_confirm=True, device="sim0")
    socket.call("Confirm", id=socket.call("Open", will_confirm=True, device="down", pooled=False)["id"])
    daemon.fault("down", "port_down")
    daemon.fault("down", "port_up")
    before, pool = daemon.get("/v1/connections")["items"], daemon.get("/v1/pool")
    assert [each["state"] for each in before] == ["active", "active", "offered", "interrupted"]
    daemon.code = None
    # The second start opens what the first made of them.
    for _ in range(2):
        daemon.process.send_signal(stop)
        daemon.process.wait()
        daemon.start()
        assert [{key: each[key] for key in before[0]} for each in daemon.get("/v1/connections")["items"]] == before
        assert daemon.get("/v1/pool")["holders"] == pool["holders"]


def test_its_history(start_daemon, released):
    daemon = start_daemon(device(), code=released)
    line = daemon.varlink()
    line.call("RunJoin", version=1, run=255)
    asked = {"send_wr": 40_000, "recv_wr": 1, "send_sge": 1, "recv_sge": 1, "inline": 0}
    failure = {"call": "ibv_create_qp", "device": "sim0", "errno": 22, "count": 3, "size_bytes": 0, "address": 0}
    line.call("RunFailed", **failure, asked=asked, met_quota=False, elastic=False)
    daemon.fault("sim0", "refuse", cgroup="/slurm/job_7")
    refusals, job = daemon.get("/v1/refusals")["items"], daemon.get("/v1/jobs/slurm:7")
    daemon.code = None
    for _ in range(2):
        daemon.process.terminate()
        daemon.process.wait()
        daemon.start()
        found = daemon.get("/v1/refusals")["items"]
        assert [was.items() <= now.items() for was, now in zip(refusals, found, strict=True)] == [True, True]
        assert daemon.get("/v1/jobs/slurm:7")["refusals"] == job["refusals"] == 1


def test_its_record_of_the_ports(start_daemon, released, tmp_path):
    write_device(tmp_path, "mlx5_0")
    daemon = start_daemon("", "--sysfs", tmp_path, simulate=False, code=released)
    eventually(lambda: list(daemon.folder.rglob("ports.json")))
    daemon.kill()
    shutil.rmtree(tmp_path / "class/infiniband/mlx5_0")
    daemon.code = None
    daemon.start()
    eventually(lambda: "port_lost" in [each["id"] for each in daemon.get("/v1/findings")["items"]])


def test_its_config_with_every_key_set(any_release, tmp_path):
    text = (any_release.parent / "source/config/rdmad.toml").read_text(encoding="utf-8")
    path = tmp_path / "rdmad.toml"
    path.write_text(re.sub(r"^# (?=\w+ = |\[\[)", "", text, flags=re.MULTILINE))
    command = [sys.executable, "-c", _PRINT_CONFIG, path]
    old, new = (json.loads(subprocess.check_output(command, env=environment(code))) for code in (any_release, None))
    assert len(old) > 40
    assert old.items() <= new.items()


_PRINT_CONFIG = """
import json, pathlib, pydantic, sys
from rdmad.server.config_file import load_config

def flat(path, value):
    if not isinstance(value, pydantic.BaseModel | list):
        return {path: repr(value)}
    parts = enumerate(value) if isinstance(value, list) else value
    return {key: leaf for name, part in parts for key, leaf in flat(f"{path}.{name}", part).items()}

print(json.dumps(flat("", load_config(pathlib.Path(sys.argv[1])))))
"""
