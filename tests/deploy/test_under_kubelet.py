"""The manifest's pod, run by a real kubelet and containerd in a guest. With no API server, it is a static pod."""

import json
import re
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.deploy.built import BUILT, EXAMPLE_POD, daemon_pod, in_manifest
from tests.support.daemon import eventually
from tests.systemd.programs import as_unit, attempt
from tests.systemd.service import STAGE, Service, run
from tests.systemd.traffic import grants, numbered_stream

pytestmark = pytest.mark.timeout(1200)

SLOW_SECONDS = 480
IMAGE = "localhost/rdmad:test"
PODS, CONFIG = Path("/run/pods"), Path("/run/config-map")
CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
containerd.runtimes.runc = {runtime_type = "io.containerd.runc.v2", options = {SystemdCgroup = true}}
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "staticPodPath": str(PODS),
    "cgroupDriver": "systemd",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "enableServer": False,
    "readOnlyPort": 10255,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    # The guest's disk is memory.
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "1Mi"},
}


def start_pod(pod):
    for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
        container |= {"image": IMAGE, "imagePullPolicy": "Never"}
    (PODS / pod["metadata"]["name"]).write_text(json.dumps(pod))


def containers(name):
    """What the kubelet says of the pod's."""
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{KUBELET['readOnlyPort']}/pods") as response:
            pods = json.load(response)["items"] or []
    except OSError:
        return []
    return [
        each
        for pod in pods
        if pod["metadata"]["name"] == f"{name}-n1"
        for each in pod["status"].get("containerStatuses", [])
    ]


def start_daemon_pod(config):
    # A static pod cannot name a ConfigMap.
    (CONFIG / "rdmad.toml").write_text(config)
    pod = daemon_pod()
    pod["spec"]["volumes"] = [
        {"name": each["name"], "hostPath": {"path": str(CONFIG)}} if "configMap" in each else each
        for each in pod["spec"]["volumes"]
    ]
    # Under emulation a busy daemon answers late.
    for probe in ("readinessProbe", "livenessProbe"):
        pod["spec"]["containers"][0][probe]["timeoutSeconds"] = 30
    pod["metadata"]["annotations"]["config"] = config
    earlier = {each.get("containerID") for each in containers("rdmad")}
    start_pod(pod)

    def is_ready():
        return [each["ready"] for each in containers("rdmad") if each.get("containerID") not in earlier] == [True, True]

    slowly(is_ready)


def slowly(check):
    """Asking often would starve the guest."""
    return eventually(lambda: check() or time.sleep(2), SLOW_SECONDS)


def logs(pattern="*"):
    return "".join(each.read_text() for each in Path("/var/log/pods").glob(f"{pattern}/*/*.log"))


@pytest.fixture(scope="module")
def node(pytestconfig):
    if not pytestconfig.getoption("in_guest"):
        pytest.skip("it starts a kubelet, so it runs only in the guest: make test-deploy")
    for folder in (PODS, CONFIG, Path("/etc/containerd")):
        folder.mkdir()
    Path("/etc/containerd/config.toml").write_text(CONTAINERD)
    Path("/etc/resolv.conf").touch()
    Path("/run/kubelet.json").write_text(json.dumps(KUBELET))
    Path("/dev/infiniband/uverbs0").chmod(0o666)
    run("systemd-sysusers", "--inline", "u messagebus -")
    run("systemctl", "start", "dbus.service", "containerd.service")
    for name in ("pause", "rdmad"):
        subprocess.run(["ctr", "--namespace=k8s.io", "images", "import", BUILT / f"{name}.tar"], check=True)
    flags = ["--config=/run/kubelet.json", "--hostname-override=n1", "--node-ip=192.0.2.1"]
    run("systemd-run", "--unit=kubelet", BUILT / "kubelet", *flags)


@pytest.fixture
def service(node, no_stray_daemon, monkeypatch):
    monkeypatch.delenv("RDMAD_SOCKET")
    yield Service()
    print(logs(), run("journalctl", "--unit=kubelet", "--lines=40", "--output=cat").stdout)


def in_pod(*command):
    (daemon,) = (each for each in containers("rdmad") if each["name"] == "rdmad")
    task = daemon["containerID"].removeprefix("containerd://")
    return run("ctr", "--namespace=k8s.io", "tasks", "exec", "--exec-id=test", task, *command).stdout


def test_from_the_pod_it_names_a_host_processs_job_and_refusal(service):
    start_daemon_pod(in_manifest("ConfigMap")["data"]["rdmad.toml"])
    slowly(lambda: service.get("/v1/status")["tracing"] == "on")
    assert [each["name"] for each in service.get("/v1/devices")["items"]] == ["rxe0"]
    assert attempt(as_unit("short", "ibv_rc_pingpong -g 1 -s 1048576", "LimitMEMLOCK=64K"))[0] != 0
    eventually(lambda: service.get("/v1/refusals?job=unit:short.service")["items"])
    said = " ".join(in_pod("rdmactl", "doctor", "--job", "unit:short.service").split())
    for words in ("ibv_rc_pingpong (pid", "memlock limit was 64 KiB", "systemctl edit short.service"):
        assert words in said
    with subprocess.Popen(as_unit("live", "ibv_rc_pingpong -g 1")):
        try:
            (holder,) = eventually(lambda: [each for each in service.get("/v1/holders")["items"] if each["qps"]])
        finally:
            run("systemctl", "stop", "live.service")
    assert (holder["job"], holder["command"]) == ("unit:live.service", "ibv_rc_pingpong")
    assert service.get("/v1/findings")["left_out"] == []


def test_its_processes_keep_no_more_privilege_than_the_units_give(service):
    def status(name):
        (pid,) = run("pgrep", "--exact", name).stdout.split()
        fields = dict(re.findall(r"^(\w+):\s*(\S*)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE))
        has_network = Path(f"/proc/{pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink()
        return fields["Uid"], int(fields["CapBnd"], 16), fields["NoNewPrivs"], has_network

    sys_admin, sys_resource, syslog, perfmon, bpf = (1 << number for number in (21, 24, 34, 38, 39))
    assert status("rdmad") == ("9474", 0, "1", True)
    assert status("rdmad-root") == ("0", sys_admin | sys_resource | syslog | perfmon | bpf, "1", False)


def test_the_example_pod_is_saved_and_named(service):
    # The kubelet closes its folder of pods' names to all but root, so they come with the traces.
    slowly(lambda: service.get("/v1/status")["tracing"] == "on")
    shutil.copy(STAGE / "unmodified", "/run")
    pod = yaml.safe_load(EXAMPLE_POD.read_text())
    # In place of a device plugin and of an image with a program.
    pod["spec"]["hostNetwork"] = True
    pod["spec"]["volumes"].append({"name": "program", "hostPath": {"path": "/run/unmodified"}})
    (container,) = pod["spec"]["containers"]
    container["volumeMounts"].append({"name": "program", "mountPath": "/unmodified"})
    container |= {"securityContext": {"privileged": True}, "command": ["/unmodified", "deep", "2000000", "1"]}
    start_pod(pod)
    (ended,) = slowly(
        lambda: [each["state"]["terminated"] for each in containers("train") if "terminated" in each["state"]]
    )
    assert (ended["exitCode"], "is elastic" in logs("default_train*")) == (0, True)
    assert eventually(lambda: service.request("GET", "/v1/jobs/default%2Ftrain-n1").body.get("id")).startswith("pod:")


def test_a_connection_lives_through_a_new_pod(service):
    with numbered_stream() as stream:
        next(stream)
        before = grants(service)
        start_daemon_pod((CONFIG / "rdmad.toml").read_text() + '[sizing]\nqueue_memory = "123MiB"\n')
        assert service.get("/v1/status")["queue_memory"]["limit_bytes"] == 123 << 20
        next(stream)
        assert len(before) == 2 and grants(service) == before
    assert "Traceback" not in logs()
