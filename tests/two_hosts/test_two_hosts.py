"""Numbered messages and windows, in both directions, through what can befall two hosts and the cables between them."""

import contextlib
import json
import re
import time

import pytest

from tests.support.daemon import eventually
from tests.support.unmodified import preloaded
from tests.two_hosts.conftest import changed

pytestmark = pytest.mark.timeout(600)

PEER_TIMEOUT_SECONDS = 15


class Link:
    """One connection, from the first host to the second."""

    def __init__(self, hosts, name="link", *, is_busy=True, **options):
        self._hosts, self._name = hosts, name
        near, far = hosts
        near.ask("connect", name, is_busy, far.address, far.ask("listen", options), options)
        far.ask("accept", name, is_busy)

    def _both(self, order):
        return [answer() for answer in [host.tell(order, self._name) for host in self._hosts]]

    def states(self):
        states = self._both("state")
        assert [each["error"] for each in states] == [None, None]
        return states

    def carries_on(self, transport, rounds=3):
        """Waits until both ends are on this transport, and have since had messages and used the other's window."""

        def there():
            states = self.states()
            return all(each["transport"] == transport for each in states) and states

        def has_moved(before, now):
            by_rdma = transport == "tcp" or now["one_sided_bytes"] > before["one_sided_bytes"]
            return by_rdma and all(now[count] >= before[count] + rounds for count in ("received", "rounds"))

        before = eventually(there)
        return eventually(lambda: (now := there()) and all(map(has_moved, before, now)) and now)

    def close(self):
        """Nothing that was sent may be missing."""
        self._both("pause")
        eventually(
            lambda: (
                (ends := self.states()) and [each["sent"] for each in ends] == [each["received"] for each in ends[::-1]]
            )
        )
        print(self.states())
        self._both("close")


@pytest.mark.parametrize("flags", [[], ["--ride-out", 60]], ids=["alone", "riding out"])
def test_a_program_outlives_15_s_with_every_packet_lost_only_if_it_rides_them_out(hosts, flags):
    """It comes before the flaps, which leave rdma_cm dead. With the usual 7 retries, Soft-RoCE would try for ever."""
    near, far = hosts
    command = f"exec env {' '.join(preloaded(*flags)) * bool(flags)} ib_write_bw -R -F --retry_count=5 -n 500"

    def counter(name):
        return int(near.ask("sh", f"cat /sys/class/infiniband/rxe0/ports/1/hw_counters/{name}"))

    # It is there from the start, since adding it drops a packet with an error, for which Soft-RoCE fails the QP.
    netem = "tc qdisc {} dev net0 root netem limit 100000 loss {}%".format
    with changed([near], netem("add", 0), "tc qdisc del dev net0 root"):
        far.ask("spawn", "server", command)
        eventually(lambda: "LISTEN" in far.ask("sh", "rdma resource show cm_id"))
        sent, exceeded = counter("sent_pkts"), counter("retry_exceeded_err")
        near.ask("spawn", "client", f"{command} 192.0.2.2")
        eventually(lambda: counter("sent_pkts") > sent + 500)
        near.ask("sh", f"{netem('change', 100)} && sleep 15 && {netem('change', 0)}")
        assert "dropped 0" not in near.ask("sh", "tc -s qdisc show dev net0")
        status, output = near.ask("finish", "client")
        far.ask("finish", "server", True)
    assert (status, counter("retry_exceeded_err") - exceeded) == ((0, 0) if flags else (1, 1)), output


def test_loss_and_reordering(hosts):
    netem = "tc qdisc add dev net0 root netem loss 2% delay 2ms reorder 2%"
    with changed(hosts, netem, "tc qdisc del dev net0 root"), contextlib.closing(Link(hosts)) as link:

        def dropped(host):
            return int(re.search(r"dropped (\d+)", host.ask("sh", "tc -s qdisc show dev net0"))[1])

        eventually(lambda: link.carries_on("rdma") and min(map(dropped, hosts)) >= 10)


@pytest.mark.parametrize("rounds", [1, pytest.param(10, marks=[pytest.mark.slow, pytest.mark.timeout(1400)])])
def test_no_read_is_short_under_reordering(hosts, rounds):
    """A round is 200 reads."""
    netem, names = "tc qdisc add dev net0 root netem delay 2ms reorder 25%", [f"reader{at}" for at in range(10)]
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.callback(Link(hosts, name, is_busy=False).close)
        stack.enter_context(changed(hosts, netem, "tc qdisc del dev net0 root"))
        results = [each for _ in range(rounds) for each in hosts[0].ask("count_wrong_reads", names, 20)]
    print(
        sum(each["one_sided"] for each in results), "reads; failovers:", [each["failovers"] for each in results[-10:]]
    )
    assert sum(each["wrong"] for each in results) == 0


def test_the_cable_is_pulled_at_one_end_and_put_back(hosts):
    with contextlib.closing(Link(hosts)) as link:
        link.carries_on("rdma")
        with changed(hosts[1:], "ip link set net0 down", "ip link set net0 up"):
            link.carries_on("tcp")
        link.carries_on("rdma")


def test_a_path_that_drops_everything_while_both_ports_stay_up_is_left_for_tcp(hosts):
    with contextlib.closing(Link(hosts)) as link:
        link.carries_on("rdma")
        with changed(hosts[:1], "tc qdisc add dev net0 root netem loss 100%", "tc qdisc del dev net0 root"):
            assert link.carries_on("tcp")[0]["reason"] == "path_failed"


def test_the_device_is_removed_at_one_end(hosts):
    with contextlib.closing(Link(hosts)) as link:
        link.carries_on("rdma")
        with changed(hosts[:1], "rdma link delete rxe0", "rdma link add rxe0 type rxe netdev net0"):
            assert link.carries_on("tcp")[0]["reason"] == "no_device"
        link.carries_on("rdma")


def test_one_daemon_is_killed(hosts):
    far = hosts[1]
    with contextlib.closing(Link(hosts)) as link:
        link.carries_on("rdma")
        far.ask("kill", "rdmad")
        link.carries_on("rdma")
        far.start_daemon()
        assert [each["failovers"] for each in link.carries_on("rdma")] == [0, 0]
        assert [each["transport"] for each in far.rdmactl("connections")["items"]] == ["rdma"]


def test_selftest_finds_soft_roce_as_its_profile_says_and_reaches_the_other_host(hosts):
    near, far = hosts
    far.ask("start", "serve", "rdmactl", "serve", "0.0.0.0:7000")
    eventually(lambda: "Listening" in far.ask("output", "serve"))
    report = near.rdmactl("selftest", far.address)
    far.ask("kill", "serve")
    checks = {each["check"]: each for each in report["checks"] + report["devices"][0]["checks"]}
    names = ("limits", "rounding", "inline", "windows", "rdma", "run", "remote", "tcp")
    assert {name: each["result"] for name, each in checks.items()} == dict.fromkeys(names, "ok"), report
    assert "a read and a write crossed the fabric" in checks["remote"]["detail"]


# tbf drops what is longer than its bucket. Behind netem it is as silent as a switch, and else Soft-RoCE is told.
@pytest.mark.parametrize(
    "place", ["root netem delay 1ms; tc qdisc add dev net0 parent 1:1", "root"], ids=["silent", "local"]
)
def test_jumbo_hosts_behind_a_1500_byte_hop_end_on_rdma(hosts, place):
    hop = f"ip link set net0 mtu 9000; tc qdisc add dev net0 handle 1: {place} tbf rate 1gbit burst 1600 limit 1mb"
    with changed(hosts, hop, "tc qdisc del dev net0 root; ip link set net0 mtu 1500"):
        for host in hosts:
            host.wait_for_port(mtu=4096)
        for epochs in (2, 1):  # The daemon spares the second connection the first one's lesson.
            with contextlib.closing(Link(hosts)) as link:
                ends = link.carries_on("rdma")
                assert [(each["mtu"], each["epoch"], each["failovers"]) for each in ends] == [(1024, epochs, 0)] * 2
        _, report = hosts[0].ask("rdmactl", "doctor", "--interval", "0", "--json")  # It also sees earlier tests' flaps.
        findings = {each["id"]: each for each in json.loads(report)["findings"]}
        assert f"1024 to {hosts[1].address}" in findings["path_mtu"]["evidence"]
    for host in hosts:
        host.ask("reload", "rdmad")
        host.wait_for_port()
        eventually(lambda host=host: not host.rdmactl("status")["narrow_paths"])


def test_a_host_that_goes_without_a_word_is_noticed_in_the_time_that_was_set(hosts):
    """The second host does not come back, so this test is the last."""
    near, far = hosts
    Link(hosts, "patient", is_busy=False)
    Link(hosts, "idle", is_busy=False, peer_timeout=PEER_TIMEOUT_SECONDS)
    Link(hosts, "busy", peer_timeout=PEER_TIMEOUT_SECONDS).carries_on("rdma")
    far.pull_the_plug()
    gone_at = time.monotonic()
    for name in ("idle", "busy"):
        error = eventually(lambda name=name: near.ask("state", name)["error"], 2 * PEER_TIMEOUT_SECONDS)
        print(f"{name}: {time.monotonic() - gone_at:.1f} s")
        assert re.match("ConnectionLost: .*(timed out|No route to host)", error)
    assert near.ask("state", "patient")["error"] is None
