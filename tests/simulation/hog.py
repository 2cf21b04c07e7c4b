"""A user takes all that they can, in a seeded order. The next user must still get a share, and root an answer."""

import contextlib
import itertools
import random
from collections import Counter
from unittest import mock

from rdmad.broker import books, broker
from rdmad.broker.records import Client
from rdmad.protocol.connections import Request
from rdmad.protocol.errors import Refused, Unavailable
from rdmad.protocol.runs import Amount, AskedCaps, MadeQp, RunChanges
from rdmad.protocol.usage import Pin
from tests.support.bench import Bench
from tests.support.daemon import device

HOG, NEXT, ROOT = 1001, 1002, 0
STEPS = 1500
ASKED = AskedCaps(send_wr=1, recv_wr=1, send_sge=1, recv_sge=1, inline=0)


class Greedy:
    """Each of its ways to take something says whether it got it."""

    def __init__(self, bench, uid, rng, listening):
        self._bench, self._uid, self._rng, self._listening = bench, uid, rng, listening
        self._numbers = itertools.count(uid * 100_000 + 1)
        self._holders = []
        self.ways = [self.holder, self.offer, self.grant, self.pin, self.report, self.listener]

    def holder(self):
        self._holders.append(self._bench.holder(next(self._numbers), self._uid))
        return True

    def _open(self, **request):
        sizes = {"block_size": self._rng.choice((64, 4096, 16_384)), "pooled": self._rng.random() < 0.7}
        return self._bench.broker.open(
            self._rng.choice(self._holders), Request(**request, **sizes if self._uid == HOG else {"block_size": 64})
        )

    def offer(self):
        """It is never confirmed."""
        return self._open(will_confirm=True).state == "offered"

    def grant(self):
        return self._open().placement is not None

    def spares(self):
        holder = self._rng.choice(self._holders)
        return bool(
            self._bench.broker.open_spare_qps(
                holder.clients.setdefault("a", Client(holder, "a")), Request(block_size=64)
            )
        )

    def pin(self):
        (device_id,) = self._bench.books.devices
        self._bench.broker.pin(
            self._rng.choice(self._holders), Pin(id=str(next(self._numbers)), device_id=device_id, size_bytes=1)
        )
        return True

    def report(self):
        runs, holder, serial = self._bench.broker.runs, self._rng.choice(self._holders), next(self._numbers)
        made = MadeQp(
            serial=serial, device="sim0", asked=ASKED, send_wr=1, recv_wr=1, inline=0, errno=0, met_quota=False
        )
        runs.report(run := holder.run or runs.start(holder, 1), RunChanges(made=[made], promised=Amount(qps=1 << 40)))
        return serial in run.qps

    def listener(self):
        owner = self._bench.books.owner_of(self._uid)
        return self._listening.enter_context(self._bench.books.events.subscribe(None, lambda: None, owner=owner))


def simulate(seed):
    """Gives how often the hog was turned down, by the way that it tried."""
    rng, turned_down = random.Random(seed), Counter()
    # Each seed makes other things the first to run out.
    budgets = f'sizing.queue_memory = "{rng.choice((8, 256))}MiB"\npool.limit = "{rng.choice((64, 4096))}MiB"\n'
    bench = Bench(budgets + device(max_qp=rng.choice((64, 4096)), max_mr=rng.choice((64, 4096))))
    bench.books.max_processes = 64
    with (
        mock.patch.object(books, "MAX_CONNECTIONS", 512),
        mock.patch.object(broker, "MAX_PINS", 64),
        contextlib.ExitStack() as listening,
    ):
        hog, *others = [Greedy(bench, uid, rng, listening) for uid in (HOG, NEXT, ROOT)]
        hog.holder()
        for way in rng.choices([*hog.ways, hog.spares], k=STEPS):
            try:
                turned_down[way.__name__] += not way()
            except (Refused, Unavailable):
                turned_down[way.__name__] += 1
        for user, name in zip(others, ("the next user", "root"), strict=True):
            for way in user.ways:
                with contextlib.suppress(Refused, Unavailable):
                    if way():
                        continue
                raise AssertionError(f"{name} got no {way.__name__} beside the hog of seed {seed}")
        bench.audit()
    return +turned_down
