"""What `rdmactl run` costs a program, against the same program alone."""

from collections.abc import Iterator
from functools import partial

from benchmarks.guest_host import guest_daemon
from benchmarks.guest_throughput import perftest
from benchmarks.harness import Line
from tests.support.unmodified import UNMODIFIED, running, under_run

# Enough writes to outlast the daemon's work on a job that starts, which shares the emulator's one thread with them.
DEPTH, WRITES, MESSAGE_BYTES = 128, 40_000, 64
OBJECTS = 1000
RATE_ROUNDS, MAKING_ROUNDS = 11, 21


def _rate(depth: int, environment: dict[str, str] | None = None) -> float:
    return perftest("ib_write_bw", MESSAGE_BYTES, WRITES * MESSAGE_BYTES, f"-t{depth}", environment=environment)


def _making(what: str, registers: int) -> Iterator[Line]:
    command = [UNMODIFIED, "time_making", OBJECTS, registers]
    with running(*command, env=under_run()) as ours, running(*command) as alone:
        sides = [lambda program=program: float(program.say()) for program in (ours, alone)]
        yield Line(f"Guest, under run: {what}", "ms", *sides, 1.5, 1.1, rounds=MAKING_ROUNDS)


def lines() -> Iterator[Line]:
    # With a quota, so that the leases are in the figures.
    with guest_daemon('[[quota]]\nuser = 0\nbytes = "1GiB"'):
        for what, flags, depth, reach, aim in (
            ("a QP that fits", [], DEPTH, 0.95, 1),
            ("elastic at an eighth of the depth", ["--max-depth", DEPTH // 8], DEPTH // 8, 0.8, 0.95),
        ):
            ours, alone = partial(_rate, DEPTH, under_run(*flags)), partial(_rate, depth)
            yield Line(
                f"Guest, under run: `ib_write_bw` at 64 B, {what}", "MiB/s", ours, alone, reach, aim, True, RATE_ROUNDS
            )
        yield from _making("making and connecting 1,000 QPs", 0)
        yield from _making("1,000 registrations of 64 KiB", 1)
