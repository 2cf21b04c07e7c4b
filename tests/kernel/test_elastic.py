"""An elastic QP against a real one, plainly and under the sanitizers."""

import os
import re

import pytest

from tests.support.daemon import Daemon, device, eventually
from tests.support.unmodified import BUILT, UNMODIFIED, finish, running, succeed, under_run

pytestmark = pytest.mark.usefixtures("in_guest", "daemon")

SEED, ROUNDS = int(os.environ.get("TWINS_SEED", 1)), int(os.environ.get("TWINS_ROUNDS", 40))
BUILDS = ["plain", "address", "thread"]


def command_and_environment(build, *flags):
    env = under_run(*flags)
    if build == "plain":
        return [UNMODIFIED], env
    # These have the library linked in. The sanitizers cannot cope with all of the addresses that the kernel may choose.
    del env["LD_PRELOAD"]
    env.setdefault("ASAN_OPTIONS", "detect_leaks=0")  # The search takes most of a minute under emulation.
    return ["setarch", "-R", BUILT / f"unmodified-{build}"], env


@pytest.fixture(scope="module")
def on_real_qps():
    lines = succeed(UNMODIFIED, "twins", SEED, ROUNDS).stdout.splitlines()
    assert len({word for line in lines for word in re.search(r"queue \d (.*) \|", line)[1].split()}) == 12
    return lines


@pytest.mark.parametrize(
    ("build", "depth", "rounds"),
    [("plain", 16, ROUNDS), ("plain", 1, ROUNDS // 3), ("address", 5, ROUNDS), ("thread", 8, ROUNDS // 3)],
)
def test_the_same_requests_give_the_same_completions(on_real_qps, build, depth, rounds):
    command, env = command_and_environment(build, "--max-depth", depth)
    done = succeed(*command, "twins", SEED, rounds, env=env)
    assert done.stdout.splitlines() == [line for line in on_real_qps if int(line.split()[1]) < rounds]
    assert "is elastic" in done.stderr and "cannot be elastic" not in done.stderr


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    "case",
    ["past_the_depth", "windows", "late_receives 4", "sleeper", "refused_late", "inline_data 900", "cached_poll"],
)
def test_a_case(build, case):
    command, env = command_and_environment(build, "--max-depth", 4, "--inline", 900)
    said = succeed(*command, *case.split(), env=env).stderr
    assert "is elastic" in said and "cannot be elastic" not in said


@pytest.mark.parametrize("case", ["past_the_depth", "windows", "late_receives 4"])
def test_that_a_real_qp_does_the_same(case):
    assert finish(UNMODIFIED, *case.split()).returncode == 0


@pytest.mark.parametrize("build", BUILDS)
def test_closing_a_device_lets_go_of_all_that_is_on_it(daemon, build):
    command, env = command_and_environment(build, "--max-depth", 4)
    with running(*command, "closes_with_a_backlog", env=env) as program:
        assert program.stdout.readline() == "closed\n", program.stderr.read()
        eventually(daemon.is_empty)
        assert (program.say(), program.wait()) == ("", 0)


@pytest.fixture(scope="module")
def like():
    """The environment in which Soft-RoCE passes for a simulated device, and cannot resize a CQ."""
    with Daemon("".join(device(name, name) for name in ("rdmavt", "mlx5", "mana"))) as simulator:

        def environment(profile, *flags):
            env = under_run(*flags, RDMAD_SOCKET=simulator.socket, QUIRK_NAME=profile)
            return env | {"LD_PRELOAD": f"{env['LD_PRELOAD']}:{BUILT / 'quirks.so'}"}

        yield environment


def test_inline_data_is_copied_unasked_where_the_driver_ignores_it(like, on_real_qps):
    done = succeed(UNMODIFIED, "twins", SEED, ROUNDS, env=like("rdmavt"))
    assert done.stdout.splitlines() == on_real_qps
    assert "(its driver has no inline data)" in done.stderr


def test_kept_completions_are_purged_where_the_provider_would(like):
    succeed(UNMODIFIED, "purged", env=like("mlx5", "--max-depth", 4))
    assert finish(UNMODIFIED, "purged", env=under_run("--max-depth", 4)).returncode == 1


def test_on_an_adapter_only_the_programs_polls_free_slots(like):
    assert "63/1 on mlx5 is elastic" in succeed(UNMODIFIED, "paced_by_polls", env=like("mlx5", "--max-depth", 4)).stderr


def test_where_a_flush_gives_no_event_a_cq_with_a_channel_gets_no_backlog(like):
    said = succeed(UNMODIFIED, "closes_with_a_backlog", env=like("mana", "--max-depth", 4)).stderr
    assert "cannot be elastic" in said and "is elastic" not in said


@pytest.mark.parametrize("case", ["child_closes", "crash_forks"])
def test_a_fork_harms_no_elastic_qp(case):
    assert "is elastic" in succeed(UNMODIFIED, case, env=under_run("--max-depth", 4, "--inline", 900)).stderr


def test_a_thread_that_is_cancelled_leaves_no_lock_held():
    succeed(UNMODIFIED, "cancelled", env=under_run("--max-depth", 4))


def test_a_direct_view_of_elastic_rings_is_refused(like):
    assert "mlx5dv_init_obj is refused" in succeed(UNMODIFIED, "direct_view", env=like("mlx5", "--max-depth", 4)).stderr


def test_a_cq_that_cannot_be_given_room_keeps_its_qp_as_asked(like):
    for entries, is_elastic in ((1, False), (63, True)):
        assert (
            "63/1 on mlx5 is elastic"
            in succeed(UNMODIFIED, "quick", entries, env=like("mlx5", "--max-depth", 4)).stderr
        ) == is_elastic


def test_a_provider_without_locks_gets_no_elastic_qp():
    (line,) = succeed(
        UNMODIFIED, "quick", env=under_run("--max-depth", 4, MLX5_SINGLE_THREADED="1")
    ).stderr.splitlines()
    assert "cannot be elastic" in line
