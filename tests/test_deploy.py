"""What can be checked of deploy/ without building anything. The rest is in tests/deploy."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from rdmad.server.config_file import load_config
from tests.deploy.built import EXAMPLE_POD, MANIFEST, ROOT, daemon_pod, in_manifest
from tests.support.daemon import BIN, eventually

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_lock_fits_the_dependencies_has_hashes_and_names_no_index():
    lines = (ROOT / "deploy/requirements.lock").read_text().replace("\\\n", "").splitlines()
    pins = [re.fullmatch(r"([\w-]+)==([\w.]+)( ; [^:/]+?)?( +--hash=sha256:[0-9a-f]{64})+", line) for line in lines]
    assert all(pins)
    versions = {pin[1]: pin[2] for pin in pins}
    for wanted in map(Requirement, PROJECT["dependencies"]):
        assert versions[wanted.name.replace("_", "-")] in wanted.specifier


def test_the_manifests_name_this_release():
    tags = re.findall(r"image: localhost/rdmad:(.*)", MANIFEST.read_text() + EXAMPLE_POD.read_text())
    assert tags == [PROJECT["version"]] * 3


def test_the_manifests_config_is_the_packages_and_serves_the_port_that_is_probed(tmp_path):
    (tmp_path / "rdmad.toml").write_text(in_manifest("ConfigMap")["data"]["rdmad.toml"])
    config, pod = load_config(tmp_path / "rdmad.toml"), daemon_pod()
    (port,) = pod["spec"]["containers"][0]["ports"]
    assert config.model_copy(update={"http": (shipped := load_config(ROOT / "config/rdmad.toml")).http}) == shipped
    assert config.http.metrics_listen == f"0.0.0.0:{port['containerPort']}"
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(port["containerPort"])


def test_the_problem_detectors_check_follows_the_nodes_health(start_daemon):
    files = in_manifest("ConfigMap", "rdmad-node-problem-detector")["data"]
    (rule,) = json.loads(files["monitor.json"])["rules"]
    daemon = start_daemon()

    def check():
        settings = os.environ | {"NODE_IP": "127.0.0.1", "RDMAD_METRICS_PORT": daemon.address.partition(":")[2]}
        done = subprocess.run([rule["path"], "-c", files["check"]], env=settings, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    daemon.ctl("sim", "refuse", "sim0")
    eventually(lambda: check() == (0, "ok\n"))
    for name in ("sim0", "sim1"):
        daemon.fault(name, "port_down")
    eventually(lambda: check() == (1, "port_lost sim0/1, port_lost sim1/1\n"))
    daemon.kill()
    assert check() == (2, "cannot tell: rdmad is away, slow or starting\n")


def test_the_epilog_ends_in_time_whatever_hangs(tmp_path):
    (tmp_path / "rdmactl").write_text("#!/bin/sh\nexec sleep 1000\n")
    (tmp_path / "rdmactl").chmod(0o755)
    settings = {"SLURM_JOB_ID": "1", "PATH": str(tmp_path), "RDMAD_EPILOG_SECONDS": "0.2"}
    done = subprocess.run([ROOT / "deploy/slurm/epilog"], env=settings, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["run", "--", "true"], "click|typing"), (["run", "--quiet", "true"], "pydantic"), (["health"], "pydantic")],
)
def test_the_commands_of_every_rank_and_node_load_little(start_daemon, arguments, unwanted):
    start_daemon()
    command = [sys.executable, "-X", "importtime", BIN / "rdmactl", *arguments]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "rdmad.cli.start" in loaded and not re.findall(rf"\| +({unwanted}|asyncio|rich)$", loaded, re.MULTILINE)


@pytest.mark.parametrize("name", ["epilog", "task-prolog"])
def test_slurms_hooks_fail_no_job_and_no_node_when_there_is_no_daemon(name):
    settings = os.environ | {"SLURM_JOB_ID": "1", "PATH": f"{BIN}:{os.defpath}"}
    done = subprocess.run([ROOT / "deploy/slurm" / name], env=settings, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(line.startswith("export ") for line in done.stdout.splitlines())
