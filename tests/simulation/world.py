"""A seeded world around the real broker, books, database and policy, on a fake clock.

It has jobs with quotas, spare QPs and programs under `rdmactl run`. Now and then a step is the whole life of a
connection between two cores, from `peers`, or a user who takes all that they can, from `hog`.

python -m tests.simulation.world STEPS [FIRST_SEED]
"""

import contextlib
import random
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

from rdmad.broker.storage import start
from rdmad.broker.storage.journal import open_books
from rdmad.config.settings import Config
from rdmad.policy.credits import Credits
from rdmad.policy.mad_queue import HostBudget, MadQueue, Message
from rdmad.protocol.connections import Confirmation, RefusalReport, Request
from rdmad.protocol.errors import Conflict, Refused
from rdmad.protocol.runs import Amount, AskedCaps, MadeQp, PriceRequest, RunChanges, RunRung
from rdmad.protocol.usage import Pin
from tests.simulation import hog, peers
from tests.simulation.host import JOBS, Host
from tests.support.bench import Bench
from tests.support.daemon import device

STEPS_PER_SEED = 100_000
STEPS_BETWEEN_AUDITS = 10_000
HOLDERS = [*range(1, 2001), *(f"web{number}" for number in range(1000))]
DEVICES = (
    device("a", ports=2, max_qp=6000)
    + device("b", "rxe", max_mr=6000)
    + device("c", "mana", memory="20MiB", memlock="8MiB")
)
FAULTS = [
    *({"kind": "fail_create", "errno": errno, "count": 8} for errno in ("ENOMEM", "EINVAL", "EAGAIN", "EMFILE", "EIO")),
    *({"kind": kind} for kind in ("port_down", "port_up", "remove", *["restore"] * 10)),
    {"kind": "port_down", "port": 1},
    {"kind": "fragment", "max_order": 3},
    {"kind": "set_gids", "gids": [{"index": 5, "address": "192.0.2.5"}]},
]
REQUESTS = [
    Request(send_wr=depth, recv_wr=3 * depth, block_size=size, pooled=pooled, fallback=fallback, will_confirm=confirm)
    for depth in (4, 64, 256)
    for size in (64, 4096)
    for pooled in (True, True, False)
    for fallback in (True, True, False)
    for confirm in (True, False)
]
REPORTS = [
    RefusalReport(id="-", **fields)
    for fields in (
        {},
        {"errno": "ENOMEM"},
        {"errno": "EINVAL"},
        {"errno": "EIO"},
        {"reason": "path_failed"},
        {"reason": "peer_declined"},
    )
]
CONFIRMATIONS = [Confirmation(id="-"), Confirmation(id="-", send_wr=1024)]
ASKED = [AskedCaps(send_wr=depth, recv_wr=depth, send_sge=1, recv_sge=1, inline=0) for depth in (64, 8192, 1 << 20)]


def config_text(queue_mib, pool_mib, quota_mib, quota_count):
    quota = f'[[quota]]\nuser = 0\nbytes = "{quota_mib}MiB"\nconnections = {quota_count}\n'
    quota += f'[[quota]]\neach = "job"\nbytes = "{quota_mib // 32}MiB"\n'
    budgets = f'sizing.queue_memory = "{queue_mib}MiB"\npool.limit = "{pool_mib}MiB"\n'
    return f"admission.setups_per_device = 16\n{budgets}{quota}{DEVICES}"


class World:
    def __init__(self, seed, state_dir):
        self.rng = random.Random(seed)
        self.done = Counter()
        self._state_dir = state_dir
        self._config = config_text(256, 8192, 6000, 3000)
        self._bookings = []  # Closed ones are weeded out when they are drawn.
        self._offers = []
        self._host = Host()
        self._owned = Counter()  # Our own map of each slab's taken blocks, kept apart from the pool's.
        self._runs = {}
        self._credits = Credits(4, lambda ticket: None)
        self._mads = MadQueue(HostBudget(30_000), 20_000, 32)
        self._timeouts_unread = 0
        self._start(0.0)
        weights = {
            self._open: 2600, self._settle_offer: 1500, self._refuse: 600, self._retry: 1000, self._close: 1300,
            self._exit: 200, self._pin: 200, self._wait: 400, self._use_credits: 1000, self._move_mads: 1000,
            self._open_spares: 200, self._use_spare: 300, self._end_client: 50, self._run_unmodified: 500,
            self._live_a_connection: 3, self._share_with_a_hog: 1,
            self._inject: 10, self._reload: 2, self._restart: 0.3,
        }  # fmt: skip
        self._actions, self._weights = list(weights), list(weights.values())

    def _start(self, now):
        self.bench = bench = Bench(self._config)
        bench.now, bench.books.events.taps = now, []
        self._stored = open_books(self._state_dir)
        start.load(bench.broker, self._stored)
        write = bench.books.flush
        bench.books.flush = lambda: (self._follow_blocks(bench.books.changed), write())
        self._host.start_daemon(bench.broker, self._stored)
        self._bookings = list(bench.books.bookings.values())
        self._offers = [booking for booking in self._bookings if booking.state == "offered"]
        self._follow_blocks(self._bookings)
        self._levels = self._levels_now()

    def _follow_blocks(self, bookings):
        moved = [booking for booking in bookings if self._runs.get(booking.id, ()) is not booking.holding.runs]
        for booking in moved:
            for slab, first, count in self._runs.pop(booking.id, ()):
                self._owned[slab.id] &= ~((1 << count) - 1 << first)
        for booking in moved:
            for slab, first, count in booking.holding.runs:
                blocks = (1 << count) - 1 << first
                assert not self._owned[slab.id] & blocks, "a block has two owners"
                self._owned[slab.id] |= blocks
                slab.fetched = booking.holder.pid is not None
            if booking.holding.runs:
                self._runs[booking.id] = booking.holding.runs
        self._offers += [booking for booking in bookings if booking.state == "offered"]

    def _levels_now(self):
        ledger, (quota, _) = self.bench.books.ledger, self.bench.books.quotas
        budgets = [(each.used_bytes, each.limit_bytes) for each in (ledger.queues, ledger.slabs, quota.budget)]
        return [*budgets, (quota.connections, quota.settings.connections)]

    def _check(self):
        levels = self._levels_now()
        # Use may stand above a limit that a reload has lowered, but it may never rise there.
        for (used, limit), (before, _) in zip(levels, self._levels, strict=True):
            assert 0 <= used <= max(limit, before), "a budget or a quota was passed"
        self._levels = levels
        assert self._credits.free + len(self._credits.in_flight) == 4, "credits do not add up"
        assert self._mads.own == self._timeouts_unread, "a timed-out send was lost"

    def _draw(self, bookings):
        while bookings:
            at = self.rng.randrange(len(bookings))
            if bookings[at].id in self.bench.books.bookings:
                return bookings[at]
            bookings[at] = bookings[-1]
            bookings.pop()
        return None

    def _open(self):
        name = self.rng.choice(HOLDERS if self.rng.random() < 0.7 else HOLDERS[:5])
        ttl_seconds = 600 if isinstance(name, str) else None
        holder, request = self._host.holder(name), self.rng.choice(REQUESTS)
        with self._within_its_jobs_quota(holder):
            self._bookings.append(self.bench.broker.open(holder, request, None, ttl_seconds, self._host.client(holder)))

    @contextlib.contextmanager
    def _within_its_jobs_quota(self, holder):
        before = [(quota.budget, quota.budget.used_bytes) for quota in holder.account.quotas if quota.job]
        yield
        assert all(each.used_bytes <= max(each.limit_bytes, used) for each, used in before), "a job's quota was passed"

    def _open_spares(self):
        holder, request = self._host.holder(self.rng.randint(1, 200)), self.rng.choice(REQUESTS[::2])
        spares = self.bench.broker.open_spare_qps(self._host.client(holder), request)
        assert not (spares and holder.account.quotas), "a quota was spent on spares"
        self._follow_blocks(spares)
        self.done["spares"] += len(spares)

    def _use_spare(self):
        if spare := next(iter(self.bench.books.spare_qps.values()), None):
            if self.rng.random() < 0.3:
                self.bench.broker.close(spare)
            else:
                self.bench.broker.take_spare_qp(spare, self.rng.choice(CONFIRMATIONS))
                self._bookings.append(spare)
                self.done["spares taken"] += 1

    def _end_client(self):
        client = self._host.client(self._host.holder(self.rng.randint(1, 2000)))
        self.bench.broker.end_client(client)

    def _run_unmodified(self):
        """Makes a QP as the preload library does, in place of the last with that serial."""
        runs, holder = self.bench.broker.runs, self._host.holder(self.rng.randint(1, 200))
        run = holder.run if holder.run and self.rng.random() < 0.9 else runs.start(holder, self.done.total())
        name, asked, serial = self.rng.choice("abc"), self.rng.choice(ASKED), self.rng.randrange(4)
        rungs = [
            RunRung(send_wr=max(asked.send_wr >> at, 1), recv_wr=asked.recv_wr, inline=asked.inline)
            for at in range(0, 9, 2)
        ]
        prices = runs.prices(PriceRequest(device=name, asked=asked, rungs=rungs))
        with self._within_its_jobs_quota(holder):
            for rung, price_bytes in zip(rungs, prices, strict=True):
                lease = runs.lease(run, Amount(qps=1, size_bytes=price_bytes), optional=rung is not rungs[-1])
                if not lease.refused:
                    caps = rung.model_dump()
                    made = MadeQp(serial=serial, device=name, asked=asked, errno=0, met_quota=rung != rungs[0], **caps)
                    runs.report(run, RunChanges(made=[made], promised=Amount()))
                    self.done["elastic"] += rung.send_wr < asked.send_wr
                    return

    def _live_a_connection(self):
        peers.simulate(self.rng.randrange(1 << 30))

    def _share_with_a_hog(self):
        self.done["hog turned down"] += hog.simulate(self.rng.randrange(1 << 30)).total()

    def _settle_offer(self):
        # The rest are left to lapse.
        if self._offers and (booking := self._offers.pop(0)).state == "offered" and self.rng.random() < 0.99:
            if self.rng.random() < 0.85:
                self.bench.broker.confirm(booking, self.rng.choice(CONFIRMATIONS))
            else:
                self.bench.broker.refuse(booking, self.rng.choice(REPORTS))

    def _refuse(self):
        if booking := self._draw(self._bookings):
            self.bench.broker.refuse(booking, self.rng.choice(REPORTS))

    def _retry(self):
        if booking := self._draw(self._bookings):
            self.bench.broker.retry(booking)

    def _close(self):
        if booking := self._draw(self._bookings):
            self.bench.broker.close(booking)

    def _exit(self):
        self.bench.broker.holder_exited(self._host.holder(pid := self.rng.randint(1, 2000)))
        self._host.end_process(pid)

    def _pin(self):
        for device_id in list(self.bench.books.devices)[-1:]:
            pin = Pin(id=self.rng.choice("xy"), device_id=device_id, size_bytes=self.rng.randint(1, 4 << 20))
            self.bench.broker.pin(self._host.holder(self.rng.randint(1, 50)), pin)

    def _wait(self):
        self.bench.advance(self.rng.expovariate(2))

    def _use_credits(self):
        credits, choice = self._credits, self.rng.random()
        if choice < 0.45:
            credits.ask(self.done.total())
        elif choice < 0.55:
            credits.withdraw(next(iter(credits.waiting), None))
        elif credits.in_flight:
            credits.complete(self.rng.choice(sorted(credits.in_flight)))

    def _move_mads(self):
        choice = self.rng.random()
        if choice < 0.6:
            self._mads.offer((self.rng.choice((1, 1, 1, 2, 3)), b""), bytes(self.rng.choice((256, 256, 2000))))
        elif choice < 0.7:
            self._mads.deliver(Message(True, 9, b"", bytes(24)))
            self._timeouts_unread += 1
        elif len(self._mads):
            self._timeouts_unread -= self._mads.take().timed_out

    def _inject(self):
        self.bench.fault(self.rng.choice("abc"), **self.rng.choice(FAULTS))

    def _reload(self, *limits):
        choices = ((8, 256, 256), (512, 8192, 8192), (256, 6000, 6000), (300, 3000, 3000))
        self._config = config_text(*limits or map(self.rng.choice, choices))
        self.bench.books.reconfigure(Config.model_validate(tomllib.loads(self._config)))
        self.bench.books.store()

    def _restart(self):
        def blocks_by_id(bookings):
            return {
                each.id: [(slab.id, *span) for slab, *span in each.holding.runs]
                for each in bookings
                if each.is_grant and each.holder.pid
            }

        # While the daemon is away, some processes and some clients end.
        holders = [each for each in self.bench.books.holders.values() if each.clients]
        ended = self.rng.sample(holders, len(holders) // 10)
        for holder in ended[::2]:
            self._host.end_process(holder.pid)
        for holder in ended[1::2]:
            self._host.ended_clients.update(holder.clients)
        before = blocks_by_id(each for each in self.bench.books.bookings.values() if each.holder not in ended)
        self._stored.database.close()
        self._owned, self._runs = Counter(), {}
        self._start(self.bench.now + 1)
        assert blocks_by_id(self._bookings) == before, "a restart lost or changed a grant, or kept a dead one"

    def _audit_jobs(self):
        by_job = Counter()
        for holder in self.bench.books.holders.values():
            if holder.uid == 0:
                by_job[f"slurm:{holder.pid % JOBS}"] += holder.account.charged_bytes
        shares = self.bench.books.quotas[1].by_job
        assert +by_job == +Counter({job: each.budget.used_bytes for job, each in shares.items()}), "jobs are mixed up"

    def run(self, steps):
        for number, action in enumerate(self.rng.choices(self._actions, self._weights, k=steps), 1):
            self.done[action.__name__] += 1
            try:
                action()
            except (Conflict, Refused):
                self.done["refused"] += 1
            self._check()
            if number % STEPS_BETWEEN_AUDITS == 0:
                self.bench.audit(within_limits=False)
                self._audit_jobs()

    def converge(self):
        """The faults stop. Every connection must get back to RDMA, and then the books must return to zero."""
        bench = self.bench
        for name in "abc":
            bench.fault(name, "restore")
        self._reload(4096, 65_536, 1 << 20, 1_000_000)
        bench.advance(20)
        bench.advance(20)
        for booking in [booking for booking in bench.books.bookings.values() if booking.is_grant]:
            bench.broker.retry(booking)
            if booking.state == "offered":
                bench.confirm(booking)
            assert booking.state == "active", f"no way back to RDMA: {booking.cause}"
        for holder in [holder for holder in bench.books.holders.values() if holder.pid]:
            bench.broker.holder_exited(holder)
        bench.advance(601)
        bench.assert_empty()
        assert not any(used for used, _ in self._levels_now())
        assert not self._stored.database.connections()

    def close(self):
        self._stored.database.close()


def simulate(seed, steps):
    with tempfile.TemporaryDirectory(prefix="rdmad-world-") as folder:
        world = World(seed, Path(folder))
        try:
            world.run(steps)
            world.converge()
        except Exception as error:
            error.add_note(f"Seed {seed}. To repeat it: python -m tests.simulation.world {steps} {seed}")
            raise
        finally:
            world.close()
    return world.done


if __name__ == "__main__":
    total, first_seed = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else random.randrange(1 << 30)
    for seed, before in enumerate(range(0, total, STEPS_PER_SEED), first_seed):
        steps = min(STEPS_PER_SEED, total - before)
        done = simulate(seed, steps)
        print(
            f"{before + steps} steps clean; seed {seed} had {done['_inject']} faults and {done['_restart']} restarts",
            flush=True,
        )
