"""Programs that would die, under `rdmactl run`; and what the daemon knows of them."""

import contextlib
import signal
import socket
import time

import pytest

from tests.support.daemon import eventually
from tests.support.unmodified import BUILT, UNMODIFIED, finish, running, succeed, under_run
from tests.systemd.programs import ADDRESS, CGROUPS, UCX, listens

pytestmark = pytest.mark.usefixtures("in_guest", "daemon")

MIB = 1 << 20
PERFTEST = "-d rxe0 -x 1 -F -n 600 -s 64"


def grants(daemon):
    return daemon.get("/v1/connections?limit=1000")["items"]


def refusals_of(daemon, pid):
    return [each for each in daemon.get("/v1/refusals?limit=1000")["items"] if each["pid"] == pid]


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        ("inline_data 900", ["--inline", 900], "Inline data of over 64 bytes is copied."),
        ("short_of_memory 65536 196608", [], "(Cannot allocate memory): the device has "),
        ("deep 2000000 100", [], "(Invalid argument): the device has 32767/100,"),
        ("deep 100 2000000", [], "Receives are cut"),
    ],
)
def test_it_dies_alone_and_lives_under_run(case, flags, words):
    assert "qp is false" in finish(UNMODIFIED, *case.split()).stderr
    (line,) = succeed(UNMODIFIED, *case.split(), env=under_run(*flags)).stderr.splitlines()
    assert line.startswith("rdmad: a QP of ") and words in line


def test_with_quiet_it_says_nothing():
    assert succeed(UNMODIFIED, "deep", 2_000_000, 1, env=under_run("--quiet")).stderr == ""


def test_inline_data_is_not_copied_unasked_and_the_line_says_how(daemon):
    for flags in ([], ["--inline", 899]):
        line, _ = finish(UNMODIFIED, "inline_data", 900, env=under_run(*flags)).stderr.splitlines()
        assert "the device takes 512" in line and "`rdmactl run --inline 900`" in line


@pytest.mark.parametrize("name", ["libibverbs.so", "libibverbs.so.1"])
def test_a_program_that_uses_dlvsym(name):
    assert finish(BUILT / "like_nccl", name).returncode == 1
    assert "the device has 16/1," in succeed(BUILT / "like_nccl", name, env=under_run("--max-depth", 16)).stderr


def rping_listens():
    return "LISTEN" in succeed("rdma", "resource", "show", "cm_id").stdout


@pytest.mark.parametrize(
    ("command", "port", "is_cut"),
    [
        ("ibv_rc_pingpong -g 1 -n 600", 18515, True),
        ("ibv_rc_pingpong -g 1 -n 600 -e", 18515, True),
        (f"ib_write_bw {PERFTEST}", 18515, True),
        (f"ib_send_bw {PERFTEST}", 18515, True),
        (f"ib_write_lat {PERFTEST} -n 20", 18515, False),
        (f"rping -V -C 50 -a {ADDRESS}", None, False),
        ("fi_pingpong -p verbs -e msg -I 100 -S 64 -c", 47592, True),
        (f"{UCX} -n 300", 13337, False),  # Its CQs are extended ones.
    ],
)
def test_packaged_programs_run_with_queues_of_16(command, port, is_cut):
    env, words = under_run("--max-depth", 16), command.split()
    with running(*words, *["-s"] * (not port), env=env) as server:
        eventually(lambda: listens(port) if port else rping_listens())
        said = succeed(*words, ADDRESS if port else "-c", env=env).stderr
        assert server.wait(60) == 0
    assert ("is elastic (--max-depth)" in said) == is_cut


def test_its_qps_are_grants_through_a_restart_until_it_frees_them_or_dies(daemon):
    with running(UNMODIFIED, "hold", 4096, 100, env=under_run("--max-depth", 64)) as program:
        assert program.say(300) == "300"
        before = eventually(lambda: len(found := grants(daemon)) == 300 and found)
        shown = {key: before[0][key] for key in ("holder", "device", "elastic", "send_wr", "recv_wr", "state")}
        assert list(shown.values()) == [f"pid:{program.pid}", "rxe0", True, 64, 63, "active"]
        assert daemon.get(f"/v1/holders/pid:{program.pid}")["registered_bytes"] == 300 * 4096
        daemon.kill()
        assert program.say(1) == "301"
        daemon.start()
        eventually(lambda: len(grants(daemon)) == 301)
        assert [each["id"] for each in grants(daemon)[:300]] == [each["id"] for each in before]
        assert program.say(-1) == "0"
        eventually(daemon.is_empty)
        assert program.say(2) == "2"
        eventually(lambda: len(grants(daemon)) == 2)


def test_a_child_is_a_holder_of_its_own_and_an_exec_frees_the_books(daemon):
    with running(UNMODIFIED, "forks", env=under_run("--max-depth", 4)) as program:
        assert program.stdout.readline() == "both\n"
        eventually(lambda: len(grants(daemon)) == 4)
        assert len({each["holder"] for each in grants(daemon)}) == 2
        assert program.say() == "replaced"
        eventually(daemon.is_empty)


def test_our_threads_take_no_signal_and_keep_no_process_alive():
    assert succeed(UNMODIFIED, "ends_by_pthread_exit", env=under_run("--max-depth", 4)).stdout == "flushed at exit\n"


def test_a_file_that_takes_our_sockets_number_is_left_alone(daemon):
    with running(UNMODIFIED, "takes_our_descriptor", env=under_run()) as program:
        assert program.stdout.readline() == "made\n"
        eventually(lambda: len(grants(daemon)) == 2)
        assert (program.say(), program.wait()) == ("", 0)


@pytest.mark.parametrize("has_extended_cq", [0, 1])
def test_a_qp_that_cannot_be_elastic_is_explained_once_and_counted(daemon, has_extended_cq):
    with running(UNMODIFIED, "extended", has_extended_cq, env=under_run("--max-depth", 4)) as program:
        assert program.stdout.readline() == "made\n"
        (grant,) = eventually(lambda: grants(daemon))
        line, other = program.communicate()[1].splitlines()
    assert (grant["elastic"], grant["send_wr"]) == (False, 63)
    assert "max_qp_wr is 1048576" in line and "classic calls" in line and "--max-depth leaves it" in other
    assert [each["cause"] for each in refusals_of(daemon, program.pid)] == ["device_limit"]


def test_a_memlock_failure_is_explained_even_with_quiet(daemon):
    command = ["prlimit", "--memlock=4096:65536", "setpriv", "--bounding-set=-ipc_lock", UNMODIFIED, "hold", 65536, 1]
    for flags, lines in (([], 2), (["--quiet"], 1)):
        with running(*command, env=under_run(*flags)) as program:
            said = program.communicate("1\n")[1].splitlines()
        (refused,) = refusals_of(daemon, program.pid)
        assert (refused["cause"], refused["limit_value"], len(said)) == ("memlock", 65536, lines)
        assert lines == 1 or said[0] == f"rdmad: {refused['detail']} Fix: {refused['fix']}"


@pytest.fixture
def quota_for_each_job(daemon):
    def reload(text, count):
        daemon.config_path.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: len(daemon.get("/v1/status")["quotas"]) == count)

    before = daemon.config_path.read_text()
    reload(before + '\n[[quota]]\neach = "job"\nbytes = "8MiB"\n', 1)
    yield
    reload(before, 0)


def in_job(number, *case, flags=()):
    (folder := CGROUPS / f"slurm/job_{number}").mkdir(parents=True, exist_ok=True)
    return running(
        "sh", "-c", f'echo 0 >{folder}/cgroup.procs; exec "$@"', "-", UNMODIFIED, *case, env=under_run(*flags)
    )


def test_a_job_that_passes_its_quota_is_refused_and_its_neighbour_is_not(daemon, quota_for_each_job):
    with in_job(1, "hold", MIB, 1) as first, in_job(1, "hold", MIB, 1) as second, in_job(2, "hold", MIB, 1) as other:
        assert (first.say(7), other.say(7)) == ("7", "7")
        # What one rank has just freed is there for the next.
        assert (first.say(-1), second.say(7), first.say(1)) == ("0", "7", "")
        line = first.stderr.readline()
        assert "ibv_reg_mr of 1 MiB" in line and "the quota of job slurm:1" in line and "Raise `bytes`" in line
        (refused,) = daemon.get("/v1/refusals?job=slurm:1")["items"]
        assert (refused["cause"], daemon.get("/v1/jobs/slurm:2")["refusals"]) == ("quota_bytes", 0)
        eventually(lambda: daemon.get("/v1/jobs/slurm:2")["connections"] == 7)


def test_what_a_busy_rank_has_leased_is_called_in_for_another(daemon, quota_for_each_job):
    with in_job(5, "busy") as busy, in_job(5, "hold", 7800 << 10, 1) as other:
        assert (busy.stdout.readline(), other.say(1)) == ("busy\n", "1")


def test_a_qp_that_would_pass_its_quota_is_made_elastic(daemon, quota_for_each_job):
    with in_job(3, "deep", 65536, 1) as program:
        assert "is elastic (a quota): the device has 8192/1," in program.communicate()[1]
    assert program.returncode == 0


def test_the_smallest_rung_may_use_a_quotas_last_quarter(daemon, quota_for_each_job):
    with in_job(4, "hold", 7 * MIB, 65536, flags=["--max-depth", 16]) as program:
        assert program.say(1) == "1"


def test_with_no_daemon_it_is_saved_all_the_same(tmp_path):
    env = under_run(RDMAD_SOCKET=str(tmp_path / "absent"))
    assert succeed(UNMODIFIED, "quick", env=env).stderr == ""
    assert "is elastic (Cannot allocate" in succeed(UNMODIFIED, "short_of_memory", 65536, 196608, env=env).stderr


def test_64_ranks_that_start_at_once_are_saved_beside_a_stopped_daemon(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.process.send_signal, signal.SIGCONT)
        env = under_run()
        ranks = [
            stack.enter_context(running(UNMODIFIED, "inline_data", 900, env=env | {"RDMAD_RUN_INLINE": "900"}))
            for _ in range(64)
        ]
        assert [("is elastic" in rank.communicate()[1], rank.returncode) for rank in ranks] == [(True, 0)] * 64


def test_under_a_limit_on_address_space_a_qp_holds_all_its_depth_or_is_not_made(daemon):
    assert "is elastic" in succeed(UNMODIFIED, "fills_its_depth", 30_000, 1800, env=under_run()).stderr
    with running(UNMODIFIED, "fills_its_depth", 30_000, 700, env=under_run()) as program:
        assert "qp is false" in program.communicate()[1]
    assert [each["cause"] for each in refusals_of(daemon, program.pid)] == ["address_space"]


@pytest.mark.parametrize(("case", "cause"), [("out_of_mappings", "map_count"), ("out_of_files", "fd_limit")])
def test_a_limit_of_the_process_is_named(daemon, case, cause):
    with running(UNMODIFIED, case, env=under_run()) as program:
        program.communicate()
    assert [each["cause"] for each in refusals_of(daemon, program.pid)] == [cause]


@pytest.mark.parametrize("reads_events", [0, 1])
def test_a_cq_that_is_too_large_is_cut_and_its_overflow_is_loud(reads_events):
    assert "has 32767" in succeed(UNMODIFIED, "large_cq", 1, env=under_run()).stderr
    done = finish(UNMODIFIED, "large_cq", 2, reads_events, env=under_run())
    assert (done.returncode, "has overflowed" in done.stderr) == (1, True), done.stderr


def test_a_stuck_daemon_is_waited_for_once_and_told_all_when_it_wakes(daemon):
    with running(UNMODIFIED, "hold", 4096, 100, env=under_run()) as program:
        assert program.say(0) == "0"
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            started = time.monotonic()
            assert program.say(100) == "100"
            assert time.monotonic() - started < 60  # A wait for each would take 300 s.
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        eventually(lambda: len(grants(daemon)) == 100)


def test_a_socket_that_never_answers_costs_one_wait(tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(tmp_path / "silent"))
        listener.listen()
        said = succeed(UNMODIFIED, "twins", 1, 2, env=under_run("--max-depth", 4, RDMAD_SOCKET=path)).stderr
    assert said.count("no quota holds") == 1 and "is elastic" in said
