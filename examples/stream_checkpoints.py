"""A training loop with no event loop streams its checkpoints to another process, through a port failure.

    python examples/stream_checkpoints.py [SECONDS OF COMPUTING BETWEEN STEPS]

So that a port can fail on cue, it starts a private daemon with a simulated device. `train` and `store` need no change
to run on two hosts with real ones.
"""

import hashlib
import multiprocessing
import struct
import sys
import time
from collections.abc import Callable

import numpy as np

import rdmad.sync

STEPS = 3
WORKERS = 2
WEIGHTS = 4 << 20
HEADER = struct.Struct("<I32s")  # the step, and a digest of the weights


def store(port: int) -> None:
    with rdmad.sync.connect("127.0.0.1", port) as connection:
        for checkpoint in connection:
            step, digest = HEADER.unpack_from(checkpoint)
            if hashlib.sha256(checkpoint[HEADER.size :]).digest() != digest:
                raise SystemExit(f"Checkpoint {step} is damaged.")
            print(f"Checkpoint {step} arrived whole. The store is on {connection.transport}.", flush=True)


def load_batch(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(WEIGHTS, dtype=np.float32)


def compute(weights: np.ndarray, step: int, seconds: float) -> None:
    # The workers are forked while the last checkpoint may still be on its way. They hold nothing of the connection.
    with multiprocessing.get_context("fork").Pool(WORKERS) as workers:
        weights += sum(workers.map(load_batch, range(step * WORKERS, (step + 1) * WORKERS)))
    busy_until = time.monotonic() + seconds
    while time.monotonic() < busy_until:
        sum(number * number for number in range(10_000))


def train(connection: rdmad.sync.Connection, seconds: float, after_sending: Callable[[int], None]) -> None:
    weights = np.zeros(WEIGHTS, dtype=np.float32)
    for step in range(1, STEPS + 1):
        compute(weights, step, seconds if step > 1 else 0)
        print(f"Sending checkpoint {step} over {connection.transport}.", flush=True)
        # This returns once the checkpoint is copied. It leaves in the background, during the next step.
        connection.send([HEADER.pack(step, hashlib.sha256(weights).digest()), weights])
        after_sending(step)


def main() -> None:
    seconds = float(sys.argv[1]) if sys.argv[1:] else 30
    with rdmad.testing.simulated_daemon('[[simulate.device]]\nname = "sim0"') as daemon:

        def fail_and_mend_the_port(step: int) -> None:
            if fault := {1: "port_down", 2: "port_up"}.get(step):
                daemon.fault("sim0", fault)

        with rdmad.sync.listen("127.0.0.1", 0) as listener:
            storing = multiprocessing.get_context("spawn").Process(target=store, args=[listener.port])
            storing.start()
            with listener.accept(timeout=60) as connection:
                train(connection, seconds, fail_and_mend_the_port)
        storing.join()
    stats = connection.stats()
    print(f"Sent {stats.bytes_sent >> 20} MiB through {stats.failovers} failover.")
    sys.exit(storing.exitcode)


if __name__ == "__main__":
    main()
