"""The preload library at work on the stand-in adapter, plainly and under the sanitizers. Most have no daemon."""

import contextlib
import fcntl
import json
import re
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

from rdmad.cli import launch
from tests.support.daemon import device, eventually
from tests.support.unmodified import BUILT, UNMODIFIED, finish, running, succeed, under_run

STANDIN = BUILT.with_name("standin")
BUILDS = ["plain", "address", "thread"]
RANKS = 64

pytestmark = pytest.mark.skipif(not launch.LIBRARY.exists(), reason="it needs a C compiler and the rdma-core headers")


@pytest.fixture(scope="module", autouse=True)
def programs():
    BUILT.mkdir(parents=True, exist_ok=True)
    with (BUILT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["make", "--silent", "host-programs"], cwd=BUILT.parents[1], check=True)


def on(provider, *flags, **more):
    env = under_run(*flags, **more)
    return env | {"LD_PRELOAD": f"{env['LD_PRELOAD']}:{STANDIN}/lib{provider}.so"}


def alone(provider="rxe", **more):
    return {"LD_PRELOAD": f"{STANDIN}/lib{provider}.so", **more}


def case(build, provider, words, *flags):
    if build == "plain":
        return succeed(UNMODIFIED, *words.split(), env=on(provider, *flags))
    # These have the library linked in. The sanitizers cannot cope with all of the addresses that the kernel may choose.
    env = under_run(*flags) | alone(provider, ASAN_OPTIONS="verify_asan_link_order=0:detect_leaks=0")
    return succeed("setarch", "-R", BUILT / f"unmodified-{build}", *words.split(), env=env)


def incidents(daemon):
    return daemon.get("/v1/incidents")["items"]


@pytest.mark.parametrize(("build", "depth"), [("plain", 16), ("plain", 1), ("address", 5), ("thread", 8)])
def test_the_same_requests_give_the_same_completions(build, depth):
    done = case(build, "rxe", "twins 1 12", "--max-depth", depth)
    assert done.stdout == succeed(UNMODIFIED, "twins", 1, 12, env=alone()).stdout
    assert "is elastic" in done.stderr and "cannot be elastic" not in done.stderr


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    ("provider", "words"),
    [
        *(("mlx5", each) for each in ("past_the_depth", "sleeper", "purged", "paced_by_polls", "inline_data 900")),
        *(("mlx5", each) for each in ("cached_poll", "refused_for_good 0", "refused_for_good 9", "direct_view")),
        *(("rxe", each) for each in ("late_receives 4", "refused_for_good 0", "closes_with_a_backlog")),
    ],
)
def test_a_case(build, provider, words):
    said = case(build, provider, words, "--max-depth", 4, "--inline", 900).stderr
    assert "is elastic" in said


@pytest.mark.parametrize("words", ["child_closes", "crash_forks", "ends_by_pthread_exit"])
def test_forks_and_exits(words):
    assert "is elastic" in case("plain", "mlx5", words, "--max-depth", 4, "--inline", 900).stderr


@pytest.mark.parametrize("plug_ins", ["first", "first second", "second first"])
@pytest.mark.parametrize("words", ["quick", "direct_view"])
def test_each_call_reaches_the_copy_of_libibverbs_that_its_caller_has(plug_ins, words):
    paths = [STANDIN / f"{name}.so" for name in plug_ins.split()]
    assert "is elastic" in succeed(STANDIN / "loads", words, *paths, env=under_run("--max-depth", 4)).stderr


def test_a_copy_in_the_global_scope_takes_every_call_as_it_would_alone():
    assert (
        "is elastic"
        in succeed(STANDIN / "loads", "quick", STANDIN / "first.so", env=on("rxe", "--max-depth", 4)).stderr
    )


def test_with_no_daemon_sends_are_halved_before_receives_down_to_the_default_floors():
    def device_has(words):
        return re.search(r"the device has (\d+/\d+)", case("plain", "rxe", words).stderr)[1]

    assert [device_has("deep 2000000 100"), device_has("deep 100 2000000")] == ["32767/100", "100/32767"]
    assert device_has("fills_its_depth 30000 3000") in ("1/7500", "1/3750")


def test_the_daemons_floors_and_its_word_against_cutting_hold(start_daemon):
    start_daemon('devices.no_grants = ["sim0"]\n' + device())
    assert finish(UNMODIFIED, "deep", 2_000_000, 1, env=on("rxe")).returncode == 1
    start_daemon("sizing.min_recv_wr = 20000\n" + device(profile="rxe"))
    assert finish(UNMODIFIED, "fills_its_depth", 30_000, 3000, env=on("rxe")).returncode == 1


@pytest.mark.parametrize(
    ("words", "cause", "figure"),
    [
        (
            "fills_its_depth 30000 700",
            "address_space",
            r"needed [\d.]+ [KM]iB of address space, but `ulimit -v` was [\d.]+ MiB",
        ),
        ("out_of_mappings", "map_count", r"had \d+ memory mappings, and vm.max_map_count is \d+"),
        ("out_of_files", "fd_limit", "all 40 of the file descriptors"),
    ],
)
def test_a_limit_of_the_process_is_named_with_its_figure(start_daemon, words, cause, figure):
    daemon = start_daemon(device(profile="rxe"))
    done = finish(UNMODIFIED, *words.split(), env=on("rxe"))
    assert (done.returncode, [each["cause"] for each in incidents(daemon)]) == (1, [cause])
    assert re.search(figure, done.stderr) and "is elastic" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("way", "status"),
    list(enumerate([0, 1, 1, 1, 1])),
    ids=["a GPU's memory", "ibv_reg_mr", "ibv_reg_mr_ex", "ibv_reg_buf_mr", "mlx5dv_open_device"],
)
def test_a_quota_counts_the_hosts_memory_however_it_is_registered(start_daemon, tmp_path, way, status):
    start_daemon(f'{device()}[[quota]]\nuser = {tmp_path.stat().st_uid}\nbytes = "1MiB"\n')
    done = finish(UNMODIFIED, "registers", way, env=on("mlx5"))
    assert (done.returncode, "Raise `bytes`" in done.stderr) == (status, bool(status))


def test_a_cq_that_is_too_large_gets_the_largest_that_fits():
    assert finish(UNMODIFIED, "large_cq", 1, env=alone()).returncode == 1
    (line,) = case("plain", "rxe", "large_cq 1").stderr.splitlines()
    assert "a CQ of 262144 entries on sim0 has 32767" in line


@pytest.mark.parametrize("reads_events", [0, 1])
def test_its_overflow_is_foretold_once_and_then_a_loud_failure(start_daemon, reads_events):
    daemon = start_daemon(device(profile="rxe"))
    done = finish(UNMODIFIED, "large_cq", 3, reads_events, env=on("rxe"))
    assert [done.stderr.count(each) for each in ("may overflow", "are lost", "count >= 0 is false")] == [1, 1, 1]
    assert [(each["call"], each["cause"]) for each in incidents(daemon)] == [("ibv_poll_cq", "device_limit")]


def test_a_cq_that_is_merely_busy_is_not_taken_to_have_overflowed():
    said = case("plain", "rxe", "never_idle").stderr
    assert "may overflow" in said and "are lost" not in said


@pytest.mark.parametrize(("seconds", "timeout"), [(1, 20), (30, 20), (31, 21), (60, 21), (3600, 27)])
def test_ride_out_lengthens_a_timeout_and_never_shortens_one(seconds, timeout):
    """The program asks for 7 retries of 4.3 s."""
    assert int(case("plain", "rxe", "prints_timeout", "--ride-out", seconds).stdout) == timeout


def test_ride_out_tries_a_move_that_timed_out_again_for_that_long():
    def status(timeouts, *flags):
        return finish(UNMODIFIED, "quick", env=on("rxe", *flags, STANDIN_TIMEOUTS=str(timeouts))).returncode

    assert [status(3), status(3, "--ride-out", 60), status(1000, "--ride-out", 1)] == [1, 0, 1]


@pytest.mark.parametrize("has_daemon", [False, True], ids=["none", "stopped"])
def test_every_rank_is_saved_without_the_daemon(start_daemon, has_daemon):
    with contextlib.ExitStack() as stack:
        if has_daemon:
            (daemon := start_daemon(device())).process.send_signal(signal.SIGSTOP)
            stack.callback(daemon.process.send_signal, signal.SIGCONT)
        env = on("rxe")
        ranks = [stack.enter_context(running(UNMODIFIED, "deep", 100_000, 1, env=env)) for _ in range(RANKS)]
        said = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * RANKS
    assert {("is elastic" in each, each.count("no quota holds")) for each in said} == {(True, int(has_daemon))}


@pytest.mark.parametrize("has_daemon", [False, True])
def test_no_thread_wakes_in_an_idle_program(start_daemon, has_daemon):
    def wakes():
        texts = (each.read_text() for each in Path(f"/proc/{program.pid}/task").glob("*/status"))
        return sum(int(re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", text)[1]) for text in texts)

    def is_still_for_a_while():
        before = wakes()
        time.sleep(1.5)
        return wakes() == before

    if has_daemon:
        start_daemon(device())
    with running(UNMODIFIED, "hold", 4096, 100, env=on("rxe", "--max-depth", 4)) as program:
        assert program.say(1) == "1"
        eventually(is_still_for_a_while, 10)


def test_an_idle_program_reports_again_to_a_daemon_that_has_restarted(start_daemon):
    daemon = start_daemon(device())
    with running(UNMODIFIED, "hold", 4096, 100, env=on("rxe")) as program:
        assert program.say(2) == "2"
        for _ in range(2):
            eventually(lambda: daemon.get("/v1/connections")["total"] == 2)
            daemon.kill()
            daemon.start()


@pytest.mark.parametrize("refused", ["RunLimits", "RunPrices", "RunReport"])
def test_one_error_from_the_daemon_costs_neither_the_socket_nor_the_quota(tmp_path, refused):
    """Its quota allows a region, and no QP."""

    def answer(listener):
        with listener.accept()[0] as line:
            has_refused = False
            while data := line.recv(1 << 16):
                call = json.loads(data[:-1])
                needs_qp = call["parameters"].get("need", {}).get("qps")
                reply = {"parameters": {"limited": True, "refused": bool(needs_qp), "line": "over the quota"}}
                if call["method"].endswith(refused) and not has_refused:
                    reply["error"], has_refused = "io.rdmad.Broker.Unavailable", True
                line.sendall(json.dumps(reply).encode() + b"\0")

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(tmp_path / "s"))
        listener.listen()
        (thread := threading.Thread(target=answer, args=[listener])).start()
        done = finish(UNMODIFIED, "quick", env=on("rxe", RDMAD_SOCKET=path))
        thread.join()
    assert done.stderr.startswith("rdmad: over the quota\n") and done.returncode == 1
