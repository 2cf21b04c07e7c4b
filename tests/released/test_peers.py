"""The last release's library and today's, against each other and against each other's daemon."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rdmad
from tests.support.daemon import device, environment, eventually
from tests.support.pairs import pair

pytestmark = pytest.mark.timeout(300)


class Peer:
    def __init__(self, stack, code, daemon):
        self.process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, Path(__file__).with_name("peer.py")],
                env=environment(code, **{"RDMAD_SOCKET": daemon.socket} if daemon else {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        stack.callback(self.process.kill)

    def tell(self, *order):
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def answer(self):
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer["result"]

    def ask(self, *order):
        self.tell(*order)
        return self.answer()


@pytest.fixture
def join():
    """Gives the connector and the acceptor. Each is named by its code and its daemon."""
    with contextlib.ExitStack() as stack:

        def join(connector, acceptor, **options):
            near, far = Peer(stack, *connector), Peer(stack, *acceptor)
            near.tell("connect", far.ask("listen", options), options)
            far.ask("accept")
            near.answer()
            return near, far

        yield join


def all_do(ends, *order):
    for end in ends:
        end.tell(*order)
    return [end.answer() for end in ends]


def wait_until_on(transport, ends):
    eventually(
        lambda: all((each["transport"], each["state"]) == (transport, "active") for each in all_do(ends, "grant"))
    )


def mixed(old_role, released, daemon):
    return [(released if role == old_role else None, daemon) for role in ("connector", "acceptor")]


@pytest.mark.parametrize("fallback", [True, False])
@pytest.mark.parametrize("old_role", ["connector", "acceptor"])
@pytest.mark.parametrize("old_daemon", [False, True], ids=["new daemon", "old daemon"])
def test_messages_and_windows_come_through_failovers(start_daemon, released, join, old_daemon, old_role, fallback):
    daemon = start_daemon(device(), code=released if old_daemon else None)
    ends = join(*mixed(old_role, released, daemon), fallback=fallback)
    assert [each["transport"] for each in all_do(ends, "grant")] == ["rdma"] * 2
    tokens, value = all_do(ends, "expose"), 0

    def use_windows():
        nonlocal value
        assert [end.ask("fill", token, value + 1) for end, token in zip(ends, tokens[::-1], strict=True)] == [value] * 2
        value += 1
        assert all_do(ends, "exposed") == [[value]] * 2

    for round_number, fault in enumerate(["port_down", "remove"], 1):
        use_windows()
        for end in ends:
            end.tell("trade", 60)
        daemon.fault("sim0", fault)
        if not fallback:
            daemon.fault("sim0", "restore")
        assert [end.answer() for end in ends] == [60 * round_number] * 2
        if fallback:
            wait_until_on("tcp", ends)
            use_windows()
            daemon.fault("sim0", "restore")
        wait_until_on("rdma", ends)
    use_windows()
    all_do(ends, "close")
    eventually(daemon.is_empty)


@pytest.mark.parametrize("served_by", ["sim0", "absent"])
@pytest.mark.parametrize("old_role", ["connector", "acceptor"])
def test_what_either_sends_before_it_closes_arrives(start_daemon, released, join, old_role, served_by):
    daemon = start_daemon(device())
    for order in (1, -1):
        sender, receiver = join(*mixed(old_role, released, daemon), device=served_by)[::order]
        sender.ask("send", 12)
        sender.ask("close")
        assert receiver.ask("receive_rest") == 12
        receiver.ask("close")
    eventually(daemon.is_empty)


@pytest.mark.parametrize("old_role", ["connector", "acceptor"])
def test_connections_outlive_an_upgrade_of_the_daemon(start_daemon, released, join, old_role):
    daemon = start_daemon(device(), code=released)
    ends = join(*mixed(old_role, released, daemon))
    all_do(ends, "expose")
    before = daemon.get("/v1/connections")["items"]
    daemon.kill()
    daemon.code = None
    daemon.start()
    eventually(lambda: [each["registered_bytes"] > 0 for each in daemon.get("/v1/holders")["items"]] == [True] * 2)
    assert [{key: each[key] for key in before[0]} for each in daemon.get("/v1/connections")["items"]] == before
    daemon.fault("sim0", "port_down")
    wait_until_on("tcp", ends)
    daemon.fault("sim0", "port_up")
    wait_until_on("rdma", ends)
    assert all_do(ends, "trade", 12) == [12] * 2
    assert [each["id"] for each in daemon.get("/v1/connections")["items"]] == [each["id"] for each in before]
    all_do(ends, "close")
    eventually(daemon.is_empty)


@pytest.mark.parametrize("served_by", ["sim0", "absent"])
def test_flush_gets_its_answer_from_an_old_peer(start_daemon, released, join, served_by):
    new, old = join(*mixed("acceptor", released, start_daemon(device())), device=served_by)
    new.ask("send", 3)
    new.ask("call", "flush")
    new.ask("call", "abort")
    old.ask("receive", 3)


@pytest.mark.parametrize("served_by", ["sim0", "absent"])
def test_an_old_peer_that_closes_still_gets_all_that_was_sent_to_it(start_daemon, released, join, served_by):
    new, old = join(*mixed("acceptor", released, start_daemon(device())), device=served_by)
    old.process.send_signal(signal.SIGSTOP)
    new.ask("send", 12)
    old.tell("close")
    old.process.send_signal(signal.SIGCONT)
    old.answer()
    new.ask("close")
    assert old.ask("receive_rest") == 12


@pytest.mark.parametrize("stage", ["create_qp", "modify_qp"])
@pytest.mark.parametrize("old_role", ["connector", "acceptor"])
def test_an_old_peer_gets_tcp_while_our_device_hangs_and_rdma_afterwards(start_daemon, released, join, old_role, stage):
    daemon = start_daemon(device())
    daemon.fault("sim0", "hang", stage=stage)
    ends = join(*mixed(old_role, released, daemon), timeout=6)
    assert [each["transport"] for each in all_do(ends, "grant")] == ["tcp"] * 2
    assert all_do(ends, "trade", 6) == [6] * 2
    daemon.fault("sim0", "restore")
    wait_until_on("rdma", ends)
    assert all_do(ends, "trade", 6) == [12] * 2


def test_an_old_daemon_hears_of_what_was_closed_while_it_was_away_and_frees_nothing_else(start_daemon, released):
    daemon = start_daemon(device(), code=released)

    async def close_while_it_is_away():
        async with pair():
            daemon.kill()

    async def connect_again():
        async with pair():
            pass

    others = daemon.varlink().call("Open")
    asyncio.run(close_while_it_is_away())
    daemon.start()
    asyncio.run(connect_again())
    assert daemon.get("/v1/connections")["items"] == [others]


@pytest.mark.parametrize("old_role", ["connector", "acceptor"])
def test_behind_a_narrow_hop_todays_end_lowers_the_mtu_for_both(start_daemon, released, join, old_role):
    daemon = start_daemon(device(path_mtu=1024))
    ends = join(*mixed(old_role, released, daemon))
    for _ in range(4):
        all_do(ends, "trade", 6)
        wait_until_on("rdma", ends)
    assert min(each["mtu"] for each in all_do(ends, "grant")) == 1024


@pytest.mark.parametrize("old_role", ["connector", "acceptor"])
def test_a_buffer_that_needs_several_keys_is_shared(start_daemon, released, join, old_role):
    ends = join(*mixed(old_role, released, start_daemon(device(max_window_size="64KiB"))))
    for owner, user in (ends, ends[::-1]):
        assert (user.ask("fill", owner.ask("expose"), 7), owner.ask("exposed")) == (0, [7])


def test_todays_commands_read_its_daemon(start_daemon, released):
    daemon = start_daemon(device(), code=released)
    daemon.open(holder="web")
    daemon.fault("sim0", "port_down")
    eventually(lambda: daemon.ctl("health", check=False).stdout.startswith("port_down sim0/1"))
    assert "the daemon is of an older release" in daemon.ctl("doctor", check=False).stdout
    eventually(lambda: daemon.ctl("health", "--config", daemon.config_path, check=False).returncode == 0)
    assert "0.2.0" in daemon.ctl("status").stdout
    assert all("web" in daemon.ctl(command).stdout for command in ("holders", "connections"))


async def test_a_peer_of_the_first_release_is_told_to_upgrade(install_release):
    with contextlib.ExitStack() as stack:
        old = Peer(stack, install_release("0.1.0"), None)
        with pytest.raises(rdmad.ConnectionLost, match=r"speaks versions \[1\].*upgrade rdmad"):
            await rdmad.connect("127.0.0.1", old.ask("listen", {}))


async def test_a_daemon_of_the_first_release_is_named_as_the_cause(start_daemon, install_release):
    daemon = start_daemon(device(), code=install_release("0.1.0"))
    async with pair() as (near, _):
        assert (near.grant.reason, "older release" in near.grant.detail) == ("no_daemon", True)
    for command in ("status", "holders", "connections", "jobs", "top"):
        done = daemon.ctl(command, check=False)
        assert done.returncode and "older release" in done.stdout + done.stderr, command
