"""Real churn against a daemon process, to show that its memory, descriptors and threads stay flat.

python -m tests.simulation.churn MINUTES
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import rdmad
from tests.support.daemon import Daemon, Varlink, device, eventually
from tests.support.mads import RestQueue, mad
from tests.support.pairs import exchange, pair

PAUSE_SECONDS = 0.25
MAX_GROWTH_BYTES = 2 << 20


def live_and_be_killed():
    async def talk():
        buffer = bytearray(100_000)
        async with pair() as ends, pair() as (near, far), await rdmad.register(buffer), far.expose(buffer) as window:
            await exchange(*ends, await near.read(window.token))
            await rdmad.subscribe_mads("sim1", 9)
            os.kill(os.getpid(), signal.SIGKILL)

    asyncio.run(talk())


def one_round(daemon, rng, number, done):
    holder = multiprocessing.get_context("fork").Process(target=live_and_be_killed)
    holder.start()
    for _ in range(5):
        daemon.open(
            holder=f"lease {number}", ttl_seconds=rng.uniform(0.1, 3), block_size=64, will_confirm=rng.random() < 0.2
        )
    with contextlib.closing(Varlink(daemon.socket)) as line:
        for _ in range(20):
            line.call("Close", id=line.call("Open", peer=f"127.0.0.{rng.randint(1, 20)}")["id"])
    queue = RestQueue(daemon, device="sim1", mgmt_class=9, max_messages=50, ttl_seconds=1)
    daemon.fault("sim1", "mad_flood", mgmt_class=9, count=200, source_lid=rng.randint(1, 60_000))
    queue.send(mad(), lid=rng.randint(1, 500), timeout_ms=100)
    daemon.fault("sim0", rng.choice(["port_down", "remove", "fail_create"]))
    for path in ("/metrics", "/v1/holders"):
        daemon.get(path)
    holder.join()
    assert holder.exitcode == -signal.SIGKILL
    daemon.fault("sim0", "restore")
    if number % 20 == 0:
        daemon.process.send_signal(signal.SIGHUP)
    done.update(holders=2, connections=29, faults=3)


def at_rest(daemon):
    eventually(lambda: daemon.is_empty() and not daemon.get("/v1/mad/subscriptions")["total"])
    resident_bytes = int(daemon.metric("rdmad_process_resident_memory_bytes"))
    time.sleep(0.2)
    return resident_bytes, *(len(list(Path(f"/proc/{daemon.process.pid}/{kind}").iterdir())) for kind in ("fd", "task"))


def main(minutes):
    logging.getLogger("rdmad").setLevel(logging.ERROR)
    rng, done, samples, number = random.Random(1), Counter(), [], 0
    with Daemon(device("sim0") + device("sim1")) as daemon:
        os.environ["RDMAD_SOCKET"] = daemon.socket
        started = time.monotonic()
        for tenth in range(1, 11):
            while time.monotonic() < started + 6 * minutes * tenth:
                one_round(daemon, rng, number := number + 1, done)
                time.sleep(PAUSE_SECONDS)
            samples.append(at_rest(daemon))
            print(
                f"{minutes * tenth / 10:g} min: resident bytes, descriptors, threads {samples[-1]} after {dict(done)}",
                flush=True,
            )
    # The first fifth fills the caches and the thread pools.
    settled, last = samples[1], samples[-1]
    assert last[0] - settled[0] < MAX_GROWTH_BYTES, "memory grew"
    assert last[1] <= settled[1], "descriptors grew"
    assert last[2] <= settled[2] + 1, "threads grew"


if __name__ == "__main__":
    main(float(sys.argv[1]))
