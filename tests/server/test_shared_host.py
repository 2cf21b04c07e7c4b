"""One user against another, each with processes and sockets of their own."""

import contextlib
import grp
import json
import os
import pwd
import re
import resource
import shutil
import signal
import socket
from pathlib import Path

import pytest

from tests.support.daemon import device, eventually
from tests.support.forked import User
from tests.support.logins import Login, from_elsewhere, get_over, needs_root

pytestmark = needs_root

ALICE, BOB, CAROL = 61_001, 61_002, 61_003
NOBODY = pwd.getpwnam("nobody")
GROUP = NOBODY.pw_gid
CONFIG = f'socket.group = "{grp.getgrgid(GROUP).gr_name}"\n'
CAPS = {"send_wr": 1, "recv_wr": 1, "send_sge": 1, "recv_sge": 1, "inline": 0}
FAILURE = {"call": "ibv_reg_mr", "device": "sim0", "errno": 12, "count": 1, "asked": CAPS, "size_bytes": 1 << 40}
FAILURE |= {"address": 0, "met_quota": False, "elastic": False}


@pytest.fixture
def login():
    with contextlib.ExitStack() as stack:
        yield lambda daemon, uid, *groups: stack.enter_context(Login(daemon, uid, *groups))


def quota(uid, **limits):
    return "\n".join(
        [f"[[quota]]\nuser = {uid}", *(f"{key} = {json.dumps(value)}" for key, value in limits.items()), ""]
    )


def error_of(reply):
    return reply.get("error", "").rpartition(".")[2]


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))


def report_qps(line, first, count):
    made = {"device": "sim0", "asked": CAPS, "send_wr": 1, "recv_wr": 1, "inline": 0, "errno": 0, "met_quota": False}
    line.call(
        "RunReport", made=[made | {"serial": at} for at in range(first, first + count)], promised={"qps": 1 << 40}
    )


# Who a caller is


def test_a_socket_stays_its_users_when_its_process_becomes_a_setuid_program(start_daemon, login):
    daemon = start_daemon(CONFIG + quota(ALICE, connections=1) + device())
    shutil.copy("/bin/sleep", program := daemon.folder / "sleep")
    os.chown(program, BOB, BOB)
    program.chmod(0o4755)
    line = (alice := login(daemon, ALICE, GROUP)).varlink()
    alice.become(program, 60)
    eventually(lambda: f"Uid:\t{ALICE}\t{BOB}" in Path(f"/proc/{alice.process.pid}/status").read_text())
    assert [line.call("Open")["transport"] for _ in range(3)] == ["rdma", "tcp", "tcp"]
    line.call("RunJoin", version=2, run=1)
    line.call("RunFailed", **FAILURE)
    assert [each["uid"] for path in ("holders", "refusals") for each in daemon.get(f"/v1/{path}")["items"]] == [
        ALICE
    ] * 2


def test_a_socket_whose_process_has_exited_holds_nothing_more(start_daemon, login):
    daemon = start_daemon(CONFIG)
    line = (alice := login(daemon, ALICE, GROUP)).varlink()
    line.call("Open")
    alice.process.kill()
    eventually(daemon.is_empty)
    assert "has exited" in line.ask("Open")["parameters"]["detail"]


# What a user may take


def test_slabs_that_a_user_keeps_cost_the_daemon_no_memory(start_daemon, login):
    daemon = start_daemon(CONFIG + 'pool.limit = "32MiB"\n' + quota(ALICE, bytes="16MiB") + device())
    line = login(daemon, ALICE, GROUP).varlink()
    for size in (64, 128, 256, 512) * 10:
        grant = line.call("Open", block_size=size)
        line.call("FetchSlab", id=grant["extents"][0]["slab"])
        line.call("Close", id=grant["id"])
    assert (len(line.descriptors), sum(os.fstat(each).st_blocks for each in line.descriptors)) == (40, 0)


def test_a_user_with_every_socket_they_can_get_leaves_some_for_the_next_and_for_root(start_daemon, login):
    daemon = start_daemon(CONFIG, preexec_fn=few_files)
    for uid in (ALICE, BOB):
        answers = []
        for process in [login(daemon, uid, GROUP) for _ in range(5)]:
            for line in (process.varlink() for _ in range(60)):
                with contextlib.suppress(BrokenPipeError):
                    line.send("GetStatus")
                answers.append(error_of(line.receive()))
        assert set(answers) == {"", "Unavailable"}
    daemon.fault("sim0", "port_down")
    assert daemon.ctl("health", check=False).stdout.startswith("port_lost sim0/1")


def test_a_full_queue_of_connects_keeps_neither_root_nor_the_group_out(start_daemon):
    daemon = start_daemon(CONFIG)
    daemon.folder.chmod(0o755)
    real = daemon.socket
    # A socket that never accepts stands for a flood that is faster than the daemon.
    Path(real).rename(real + ".moved")
    with socket.socket(socket.AF_UNIX) as full, socket.socket(socket.AF_UNIX) as first:
        full.bind(real)
        Path(real).chmod(0o662)
        os.chown(real, 0, GROUP)
        full.listen(0)
        first.connect(real)
        for user in (None, User(ALICE, (GROUP,))):
            assert daemon.ctl("health", user=user).stdout.startswith("ok")
        kept_out = daemon.ctl("health", user=User(BOB), check=False)
        assert (kept_out.returncode, kept_out.stdout[:11]) == (2, "cannot tell")


def test_unconfirmed_offers_of_one_user_leave_slots_for_the_next(start_daemon, login):
    daemon = start_daemon(CONFIG + "admission.wait_seconds = 0.01\n" + device())
    alice, bob = (login(daemon, uid, GROUP).varlink() for uid in (ALICE, BOB))
    assert [alice.call("Open", will_confirm=True)["transport"] for _ in range(33)].count("rdma") == 23
    assert bob.call("Open", will_confirm=True)["transport"] == "rdma"


def test_claimed_pins_take_nothing_from_the_device(start_daemon, login):
    daemon = start_daemon(CONFIG + device(max_mr=64))
    alice, bob = (login(daemon, uid, GROUP).varlink() for uid in (ALICE, BOB))
    device_id = daemon.get("/v1/devices/sim0")["id"]
    for number in range(100):
        alice.ask("Pin", id=str(number), device_id=device_id, size_bytes=1)
    assert bob.call("Open")["transport"] == "rdma"


def test_reports_under_run_stop_at_the_quota_even_outside_the_group(start_daemon, login):
    daemon = start_daemon(CONFIG + quota(ALICE, connections=2) + device())
    for groups in ((GROUP,), ()):
        with contextlib.closing(login(daemon, ALICE, *groups).varlink()) as line:
            assert line.call("RunJoin", version=2, run=1)["limited"]
            report_qps(line, 0, 128)
            status = daemon.get("/v1/status")
            assert (status["rdma_connections"], status["quotas"][0]["connections"]) == (2, 2)
        eventually(daemon.is_empty)


def test_listeners_of_one_user_leave_room_for_the_next_and_for_root(start_daemon, login):
    daemon = start_daemon(CONFIG)

    def listens(user):
        (client := user.tcp()).sendall(b"GET /v1/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return client.recv(12).endswith(b"200")

    alice, bob = login(daemon, ALICE), login(daemon, BOB)
    assert [sum(listens(user) for _ in range(64)) for user in (alice, bob)] == [45, 12]
    (line := daemon.varlink()).send("Subscribe", {"all": True}, more=True)
    assert line.receive()["parameters"]["event"]["kind"] == "subscribed"


def test_a_local_user_who_hides_behind_many_addresses_has_one_share(start_daemon):
    daemon = start_daemon(CONFIG)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(from_elsewhere(daemon, f"127.0.0.{2 + at}")) for at in range(64)]
        for client in clients:
            client.sendall(b"GET /v1/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert sum(client.recv(12).endswith(b"200") for client in clients) == 45


def test_a_client_that_reads_no_descriptors_is_sent_few_and_keeps_its_place_after_it_hangs_up(start_daemon, login):
    daemon = start_daemon(CONFIG + device(), preexec_fn=few_files)
    line = (alice := login(daemon, ALICE, GROUP)).varlink()
    slab = line.call("Open")["extents"][0]["slab"]
    for _ in range(20):
        line.send("FetchSlab", {"id": slab})
    line.send("Open")
    root = daemon.varlink()
    assert {root.call("GetStatus")["status"]["rdma_connections"] for _ in range(50)} == {1}
    assert ["error" in line.receive() for _ in range(21)] == [False] * 21

    def fetches_and_hangs_up():
        other = alice.varlink()
        with contextlib.suppress(OSError):
            other.send("FetchSlab", {"id": slab})
            other.socket.shutdown(socket.SHUT_WR)
        return b"error" not in other.socket.recv(16, socket.MSG_PEEK)

    assert not all(fetches_and_hangs_up() for _ in range(128))


def test_claimed_regions_stop_at_the_memlock_limit(start_daemon, login):
    daemon = start_daemon(CONFIG + quota(ALICE, bytes="1TiB") + device())
    line = (alice := login(daemon, ALICE)).varlink()
    line.call("RunJoin", version=2, run=1)
    line.call("RunReport", regions=[{"device": "sim0", "count": 1, "size_bytes": 1 << 39}], promised={})
    limit = re.search(r"locked memory +(\w+)", Path(f"/proc/{alice.process.pid}/limits").read_text())[1]
    assert daemon.get("/v1/status")["quotas"][0]["used_bytes"] == (int(limit) if limit.isdigit() else 1 << 39)


def test_a_lone_user_at_the_end_of_their_share_is_a_finding(start_daemon, login):
    daemon = start_daemon(CONFIG + 'pool.limit = "64MiB"\n' + device())
    line = login(daemon, ALICE, GROUP).varlink()
    while line.call("Open", send_wr=8, recv_wr=8)["transport"] == "rdma":
        pass
    pool = daemon.get("/v1/status")["pool"]
    assert pool["used_bytes"] < 0.75 * pool["limit_bytes"] and pool["fullest_ratio"] > 0.9
    assert "budget_low" in [each["id"] for each in daemon.get("/v1/findings")["items"]]


def test_a_grant_does_not_wait_behind_reads(start_daemon, login):
    daemon = start_daemon(CONFIG + device())
    line, alice = daemon.varlink(), login(daemon, NOBODY.pw_uid)
    for _ in range(100):
        line.call("Open", block_size=64)
    readers = [alice.tcp() for _ in range(200)]
    assert alice.get("/healthz").status == 200  # They have all been accepted.
    daemon.process.send_signal(signal.SIGSTOP)
    for reader in readers:
        reader.sendall(b"GET /v1/connections HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
    line.send("Open")
    daemon.process.send_signal(signal.SIGCONT)
    line.receive()
    for _ in range(4):
        line.call("Open")
    # Each list tells by its total whether it was made before or after the last grant.
    totals = [json.loads(reader.makefile("rb").read().partition(b"\r\n\r\n")[2])["total"] for reader in readers]
    assert totals.count(105) > 100


# What a user may see


@pytest.fixture
def busy(start_daemon, login):
    """Alice and Bob have each been refused, and each has a QP. Bob has also gone to TCP."""
    daemon = start_daemon(CONFIG + quota(BOB, connections=2) + device(), token="secret")
    users = {ALICE: login(daemon, ALICE, GROUP), BOB: login(daemon, BOB, GROUP)}
    for user in users.values():
        (line := user.varlink()).call("RunJoin", version=2, run=1)
        report_qps(line, 0, 1)
        line.call("RunFailed", **FAILURE)
    assert users[BOB].varlink().call("Open")["transport"] == "tcp"
    return daemon, users[ALICE].process.pid, users[BOB].process.pid


READS = [
    *("status", "pool", "findings", "devices", "connections", "shortfalls", "holders", "holders?state=exited"),
    *("jobs", "jobs?state=ended", "refusals", "mad/subscriptions"),
]


def test_over_http_a_user_reads_their_own_and_nothing_of_anothers(busy, login):
    daemon, alices_pid, bobs_pid = busy
    alice = login(daemon, ALICE)
    seen = json.dumps([alice.get(f"/v1/{path}").body for path in READS])
    assert f'"pid:{alices_pid}"' in seen
    assert not [word for word in (f"pid:{bobs_pid}", f"pid {bobs_pid}", f"user {BOB}", f'"uid": {BOB}') if word in seen]
    assert [each["uid"] for each in alice.get("/v1/refusals").body["items"]] == [ALICE]
    assert alice.get(f"/v1/holders/pid:{bobs_pid}").status == 404
    assert alice.get("/v1/status").body["shown"] == "own"
    member = login(daemon, NOBODY.pw_uid)
    assert [each["uid"] for each in member.get("/v1/refusals").body["items"]] == [ALICE, BOB]


def test_outside_the_group_a_user_asks_about_their_own_and_takes_no_grant(busy, login):
    daemon, _, _ = busy
    refusals = json.loads(daemon.ctl("refusals", "--json", user=User(ALICE)).stdout)
    assert [each["uid"] for each in refusals["items"]] == [ALICE]
    assert "Only your own jobs" in daemon.ctl("status", user=User(ALICE)).stdout
    line = login(daemon, CAROL).varlink()
    assert {error_of(line.ask(method)) for method in ("Open", "Explain", "OpenSpareQps", "Reattach")} == {"Forbidden"}


def test_a_user_hears_the_nodes_events_and_their_own(busy, login):
    daemon, _, _ = busy
    (events := login(daemon, ALICE).varlink()).send("Subscribe", {"all": True}, more=True)
    events.receive()
    for uid in (BOB, ALICE):
        login(daemon, uid, GROUP).varlink().call("Open", device="absent")
    daemon.fault("sim0", "port_down")
    heard = [events.receive()["parameters"]["event"] for _ in range(2)]
    assert [(each["kind"], each["uid"]) for each in heard] == [("fallback", ALICE), ("port_down", None)]


def test_another_host_reads_the_node_and_nothing_that_names_a_user_unless_it_is_public(busy):
    daemon, _, bobs_pid = busy
    daemon.varlink().call("Open")

    def answers():
        return {path: get_over(from_elsewhere(daemon), f"/v1/{path}") for path in READS}

    served = {path: each.body for path, each in answers().items() if each.status != 403}
    assert list(served) == ["status", "pool", "findings", "devices"]
    assert not [word for word in ("pid:", str(BOB), "python") if word in json.dumps(served)]
    assert "pool_holder_used_bytes{" not in get_over(from_elsewhere(daemon), "/metrics").body
    daemon.config_path.write_text("http.public = true\n" + daemon.config_path.read_text())
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in daemon.log)
    assert f"pid:{bobs_pid}" in json.dumps(answers()["holders"].body)
    assert "pool_holder_used_bytes{" in get_over(from_elsewhere(daemon), "/metrics").body


def test_a_socket_that_everybody_may_read_makes_everybody_a_member(start_daemon, login):
    daemon = start_daemon(CONFIG)
    Path(daemon.socket).chmod(0o666)
    assert login(daemon, CAROL).varlink().call("Open")["transport"] == "rdma"


@pytest.mark.parametrize("header", [b"Expect", b"Host", b"Origin", b"Authorization", b"Content-Type", b"Connection"])
def test_a_header_that_is_no_text_is_never_our_error(start_daemon, header):
    daemon = start_daemon(token="secret")
    for start in (b"GET /v1/status", b"POST /v1/connections", b"GET /nowhere", b"GET /v1/holders/%ff?search=%ff"):
        with socket.create_connection(daemon.host_and_port) as client:
            client.sendall(
                start + b" HTTP/1.1\r\n" + b"Host: localhost\r\n" * (header != b"Host") + header + b": \xff\r\n\r\n"
            )
            assert int(client.recv(12)[-3:]) < 500
