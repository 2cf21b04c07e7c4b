"""Real programs die of each cause that Soft-RoCE can show. Their stories name it, and the fix makes them run."""

import contextlib
import http.server
import itertools
import json
import re
import socketserver
import sys
import threading

import pytest

from tests.support import forked
from tests.support.browser import needs_browser, start_browser
from tests.support.daemon import eventually
from tests.support.manual import ROOT, blocks, shows
from tests.support.unmodified import BUILT, preloaded
from tests.two_hosts.conftest import changed

pytestmark = pytest.mark.timeout(600)

FAR = "192.0.2.2"
WRITE_BW = "ib_write_bw -F -n 50"
RELAY = (
    "import socket, sys; line = socket.socket(socket.AF_UNIX); line.connect(sys.argv[1]); "
    "line.sendall(' '.join(sys.argv[2:]).encode() + b'\\n'); sys.stdout.buffer.write(line.makefile('rb').read())"
)

names = (f"job{number}" for number in itertools.count())


@pytest.fixture(scope="module", autouse=True)
def tracing(hosts):
    hosts[1].ask("sh", "date --set='+7 seconds'")
    for host in hosts:
        host.ask("spawn", "root", "exec .venv/bin/rdmad-root")
    for host in hosts:
        eventually(lambda host=host: host.get("/v1/status")["tracing"] == "on")
        assert host.get("/v1/status")["tracing_gaps"] == []
    yield
    for host in hosts:
        host.ask("finish", "root", True)


@pytest.fixture(scope="module")
def across(hosts, tmp_path_factory):
    """Runs `doctor --nodes` out here. Its remote shell hands each command to a guest's agent."""

    class Relay(socketserver.StreamRequestHandler):
        def handle(self):
            node, *command = self.rfile.readline().decode().split()
            self.wfile.write(hosts[int(node[-1]) - 1].ask(*command)[1].encode())

    def ask(name, as_text=False):
        via = f'{sys.executable} -c "{RELAY}" {path} {{node}}'
        done = forked.run(
            "rdmactl",
            "doctor",
            "--job",
            f"{name}.service",
            "--nodes",
            "n[1-2]",
            "--via",
            via,
            *["--json"] * (not as_text),
        )
        print(done.stdout, done.stderr)
        return done.stdout if as_text else json.loads(done.stdout)

    path = tmp_path_factory.mktemp("via") / "s"
    with socketserver.ThreadingUnixStreamServer(str(path), Relay) as server:
        threading.Thread(target=server.serve_forever).start()
        yield ask
        server.shutdown()


def begin(host, name, command, cgroup=None):
    folder = f"/sys/fs/cgroup/{cgroup or f'system.slice/{name}.service'}"
    host.ask("spawn", name, f"mkdir -p {folder} && echo $$ >{folder}/cgroup.procs && exec {command}")


def under_run(command, *flags):
    return f"env {' '.join(preloaded(*flags))} RDMAD_SOCKET= {command}"


def alone(host, command):
    begin(host, name := next(names), command)
    return name, *host.ask("finish", name)


def begin_pair(hosts, client, server, name=None):
    near, far = hosts
    begin(far, name := name or next(names), server)
    eventually(lambda: re.search("LISTEN|:18515", far.ask("sh", "rdma resource show cm_id; ss -Hltn src :18515")))
    begin(near, name, f"{client} {FAR if ' -R' in client else far.address}")
    return name


def pair(hosts, client, server):
    """Gives the job's name, and the client's status."""
    name = begin_pair(hosts, client, server)
    status, output = hosts[0].ask("finish", name)
    print(output, hosts[1].ask("finish", name, bool(status)))
    return name, status


def story_of(host, name, cause):
    def told():
        story = host.get(f"/v1/jobs/{name}.service/story")
        return story.get("first_incident") and story

    story = eventually(told)
    assert story["first_incident"]["cause"] == cause, story
    return story


def sent_packets(host):
    return int(host.ask("sh", "cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"))


def begin_traffic(hosts, name=None):
    before, command = sent_packets(hosts[0]), "ib_write_bw -F -R --retry_count=5 -u 17 -n 100000"
    name = begin_pair(hosts, command, command, name)
    eventually(lambda: sent_packets(hosts[0]) > before + 500)
    return name


def test_a_healthy_job_has_its_peers_and_no_incident(hosts):
    name, status = pair(hosts, f"{WRITE_BW} -x 1 -q 3 -u 18", f"{WRITE_BW} -x 1 -q 3")
    story = eventually(lambda: (told := hosts[0].get(f"/v1/jobs/{name}.service/story")).get("peers") and told)
    assert (status, story["verdict"], story["incidents"], story["first_exit"]) == (0, "nothing_seen", [], None)
    expected = {"device": "rxe0", "port": 1, "gid_index": 1, "gid_type": "roce_v2", "address": "192.0.2.1", "peer": FAR}
    (peer,) = story["peers"]
    assert peer.items() >= (expected | {"mtu": 1024, "timeout": 18, "retry_cnt": 7, "qps": 3}).items()
    said = hosts[0].ask("rdmactl", "doctor", "--job", f"{name}.service")[1]
    assert "QPs that it has connected: 3." in said and not re.search(r"\bok\b|\b0 QPs", said), said


def test_a_gid_of_another_family_at_one_end(hosts, across):
    """Only the server gets as far as to connect its QP."""
    pingpong = "ibv_rc_pingpong -n 5 -g"
    name, _ = pair(hosts, f"{pingpong} 0", f"{pingpong} 1")
    assert "Have the peer use its own IPv4" in story_of(hosts[1], name, "gid_unusable")["fix"]
    assert across(name)["culprit"] == "n1"
    name, _ = pair(hosts, f"{pingpong} 1", f"{pingpong} 0")
    story = story_of(hosts[1], name, "gid_unusable")
    assert (story["verdict"], across(name)["culprit"]) == ("failed", "n2")
    index = re.search(r"NCCL_IB_GID_INDEX=(\d+)", story["fix"])[1]
    assert pair(hosts, f"{pingpong} 1", f"{pingpong} {index}")[1] == 0


def test_no_grh(hosts):
    name, _ = pair(hosts, "ibv_rc_pingpong -n 5", "ibv_rc_pingpong -n 5")
    story = story_of(hosts[1], name, "gid_unusable")
    assert "RoCE needs a GRH" in story["detail"] and "Use GID index 1 " in story["fix"]


def test_a_gid_that_no_router_forwards(hosts):
    with changed(hosts[1:], "sysctl net.ipv6.conf.net0.disable_ipv6=1", "true"):
        name, _ = pair(hosts, f"{WRITE_BW} -x 0", f"{WRITE_BW} -x 0")
    story = story_of(hosts[0], name, "gid_unusable")
    assert re.search(r"GID index 0 \(fe80:.*which no router forwards", story["detail"])
    assert "index 1 (192.0.2.1, RoCE v2)" in story["fix"] and "UCX_IB_GID_INDEX=1" in story["fix"]


@pytest.mark.parametrize(("address", "cause"), [("192.0.2.101", "peer_unreachable"), ("203.0.113.1", "no_route")])
def test_a_rail_that_does_not_reach_the_peer(hosts, address, cause):
    rail = (
        f"ip link add v0 type veth peer name v1 && ip address add {address}/24 dev v0 metric 9 && "
        "ip link set v0 up && ip link set v1 up && rdma link add rxe1 type rxe netdev v0"
    )
    with changed(hosts[:1], rail, "rdma link delete rxe1; ip link delete v0"):
        eventually(lambda: [each["usable"] for each in hosts[0].get("/v1/devices")["items"]] == [True, True])
        name, _ = pair(hosts, f"{WRITE_BW} -x 1 -d rxe1", f"{WRITE_BW} -x 1")
        story = story_of(hosts[0], name, cause)
        assert f"ibv_modify_qp on rxe1/1 to {FAR} failed with ETIMEDOUT" in story["detail"]
        device = re.search(r"UCX_NET_DEVICES=(\w+)", story["fix"])[1]
        assert pair(hosts, f"{WRITE_BW} -x 1 -d {device}", f"{WRITE_BW} -x 1")[1] == 0


def test_a_failure_that_is_tried_again_with_success_is_handled(hosts):
    near, client = hosts[0], under_run(f"{WRITE_BW} -x 1", "--ride-out", 60)
    with changed(
        [near], "tc qdisc add dev net0 root netem loss 100%; ip neigh flush dev net0", "tc qdisc del dev net0 root"
    ):
        hosts[1].ask("sh", "ip neigh replace 192.0.2.1 lladdr 02:00:00:00:00:01 dev net0 nud reachable")
        name = begin_pair(hosts, client, f"{WRITE_BW} -x 1")
        story_of(near, name, "peer_unreachable")
    assert [host.ask("finish", name)[0] for host in hosts] == [0, 0]
    story = near.get(f"/v1/jobs/{name}.service/story")
    assert (story["verdict"], [each["handled"] for each in story["incidents"]]) == ("nothing_seen", [True])


@pytest.mark.parametrize(
    ("address", "cause", "words"),
    [
        (FAR, "peer_unreachable", "Nothing listens there"),
        ("192.0.2.77", "peer_unreachable", "the look-up of its address"),
        ("198.51.100.2", "no_route", "leaves by net1, which has no RDMA device"),
    ],
)
def test_rdma_cm(hosts, address, cause, words):
    name, status, _ = alone(hosts[0], f"rping -c -C 1 -a {address}")
    story = story_of(hosts[0], name, cause)
    assert status and words in story["detail"] and story["first_incident"]["peer"] == address


@pytest.mark.parametrize(
    ("how", "cause"), [("no_receive", "peer_not_ready"), ("no_memory", "not_registrable"), ("no_port", "unknown")]
)
def test_with_no_preload_library(hosts, how, cause):
    name, status, _ = alone(hosts[0], f"{BUILT}/breaks {how}")
    assert status == 1 and story_of(hosts[0], name, cause)["first_incident"]["certain"]
    eventually(lambda: story_of(hosts[0], name, cause)["verdict"] == "failed")


@pytest.mark.parametrize("kind", ["", "extended"])
def test_the_preload_library_tells_of_the_first_failed_completion_and_of_no_orderly_flush(hosts, kind):
    for how, cause, status in (("bad_key", "remote_access", 10), ("no_receive", "peer_not_ready", 13)):
        name, _, said = alone(hosts[0], under_run(f"{BUILT}/breaks {how} {kind}"))
        (incident,) = story_of(hosts[0], name, cause)["incidents"]
        assert (incident["call"], incident["peer"], incident["certain"]) == ("ibv_poll_cq", "192.0.2.1", True)
        assert f"rdmad: A request on rxe0/1 to 192.0.2.1 completed with status {status} (" in said
    name, status, said = alone(hosts[0], under_run(f"{BUILT}/breaks well {kind}"))
    assert (status, said, hosts[0].get(f"/v1/jobs/{name}.service/story")["incidents"]) == (0, "", [])


def test_qps_that_stay_in_the_error_state_and_a_port_that_is_shared(hosts):
    near = hosts[0]
    begin(near, stays := next(names), f"{BUILT}/breaks stays")
    assert "2 of its QPs on rxe0/1 are in the error state" in story_of(near, stays, "unknown")["detail"]
    story = story_of(near, alone(near, f"{BUILT}/breaks no_receive")[0], "peer_not_ready")
    near.ask("finish", stays, True)
    assert not story["first_incident"]["certain"] and "which others used too" in story["detail"]


@needs_browser
def test_the_page_of_a_job_that_was_really_traced(hosts, tmp_path):
    class Relay(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, media_type, text = hosts[0].ask("fetch", self.path)
            self.send_response(status)
            self.send_header("Content-Type", f"{media_type}; charset=utf-8")
            self.end_headers()
            self.wfile.write(text.encode())

    name, _, _ = alone(hosts[0], under_run(f"{BUILT}/breaks bad_key"))
    with http.server.HTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            with start_browser(tmp_path) as browser:
                browser.call("/url", url=f"http://127.0.0.1:{server.server_port}/#job=unit:{name}.service")
                browser.sees("#story", r"first cause is remote_access.* breaks \(pid \d+\) exited .* 192.0.2.1 rxe0/1")
        finally:
            server.shutdown()


def test_a_live_pod_that_has_no_libibverbs_and_no_device(hosts):
    near, uid = hosts[0], "12345678-1234-1234-1234-123456789abc"
    near.ask("sh", f"mkdir -p /tmp/image /var/log/pods/ml_train-0_{uid} && cp /job/busybox /tmp/image")
    begin(near, "pod", "chroot /tmp/image /busybox sleep 600", f"kubepods/pod{uid}/main")

    def causes():
        story = near.rdmactl("doctor", "--job", "ml/train-*")
        return story["verdict"], [each["cause"] for each in story["incidents"]]

    assert causes() == ("suspect", ["provider_missing", "device_denied"])
    near.ask(
        "sh",
        "cd /tmp/image && mkdir -p usr/lib dev && cp -a /usr/lib/*/libibverbs* usr/lib && cp -a /dev/infiniband dev",
    )
    assert causes() == ("nothing_seen", [])
    near.ask("finish", "pod", True)


def test_mtus_that_differ(hosts, across):
    name, status = pair(hosts, "ibv_rc_pingpong -g 1 -m 1024", "ibv_rc_pingpong -g 1 -m 512")
    found = across(name)
    assert (status, found["culprit"]) == (1, None)
    assert found["detail"] == "n1 used an MTU of 1024 on QPs for which n2 used 512."
    name, _ = pair(hosts, under_run("ibv_rc_pingpong -g 1 -m 1024"), "ibv_rc_pingpong -g 1 -m 512")
    story_of(hosts[0], name, "mtu_mismatch")
    mtu = re.search(r"MC_MTU=(\d+)", found["fix"])[1]
    assert pair(hosts, *[f"ibv_rc_pingpong -g 1 -n 5 -m {mtu}"] * 2)[1] == 0


def test_a_process_that_is_killed_at_one_end(hosts, across):
    near, far = hosts
    name = begin_traffic(hosts)
    far.ask("finish", name, True)
    assert near.ask("finish", name)[0] == 1
    story = story_of(near, name, "peer_unreachable")
    assert (story["first_incident"]["peer"], story["first_incident"]["certain"]) == (FAR, True)
    found = across(name)
    assert (found["verdict"], found["culprit"], "was killed by SIGKILL" in found["detail"]) == ("failed", "n2", True)


def test_a_link_that_drops_for_2_s_at_one_end_is_told_after_a_restart(hosts, across):
    """It is the last, since a flap leaves rdma_cm dead until the device is added anew."""
    near, far = hosts
    name = begin_traffic(hosts, "train")
    with contextlib.ExitStack() as stack:
        stack.callback(far.wait_for_port)
        stack.callback(far.ask, "sh", "rdma link delete rxe0; rdma link add rxe0 type rxe netdev net0")
        stack.callback(far.ask, "finish", name, True)
        dropped_at = float(far.ask("sh", "date +%s.%N; ip link set net0 down; sleep 2; ip link set net0 up"))
        status, said = near.ask("finish", name)
        assert status == 1
    far.ask("kill", "rdmad")
    far.start_daemon()
    first = story_of(far, name, "port_down")["first_incident"]
    assert (first["device"], first["port"]) == ("rxe0", 1) and 0 < first["first_time"] - dropped_at < 2
    assert across(name)["culprit"] == "n2"
    (session,) = blocks(ROOT / "README.md", "text")
    for step, output in zip(session.split("$ ")[1:], (said, across(name, as_text=True)), strict=True):
        assert shows(output, step.splitlines()[1:]), output
    assert "port_down: this node\n  rxe0/1 went down." in far.ask("rdmactl", "incidents", "--since", "10m")[1]
    far.ask("rdmactl", "health", "--clear", "all")
