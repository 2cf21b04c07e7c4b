"""Opens, refusals, closes, expiries and faults in any order."""

import contextlib

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from rdmad.protocol.errors import Conflict
from rdmad.protocol.reasons import Reason
from tests.support.bench import Bench
from tests.support.daemon import device

MEMLOCK_BYTES = 10 << 20
CONFIG = f"""
sizing.queue_memory = "1MiB"
pool.limit = "16MiB"
admission.setups_per_device = 2
{device("a", max_qp=5, ports=2, memlock=MEMLOCK_BYTES)}
{device("b", "mana", max_mr=3, memory="2MiB", memlock=MEMLOCK_BYTES)}
"""

picks = st.integers(0, 1000)
faults = st.sampled_from(
    [
        {"kind": "fail_create", "errno": "ENOMEM", "count": 2},
        {"kind": "fail_create", "errno": "EIO", "count": 20},
        {"kind": "fail_create", "errno": "EINVAL"},
        {"kind": "fragment", "max_order": 3},
        {"kind": "port_down", "port": 1},
        *({"kind": kind} for kind in ("port_down", "port_up", "remove", "restore", "restore")),
    ]
)
reports = st.fixed_dictionaries(
    {},
    optional={
        "errno": st.sampled_from(["ENOMEM", "EINVAL", "EAGAIN", "EIO"]),
        "reason": st.sampled_from([Reason.PATH_FAILED, Reason.PEER_DECLINED, Reason.MEMLOCK]),
        "final": st.booleans(),
        "keep_blocks": st.booleans(),
    },
)


class Books(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.bench = Bench(CONFIG)

    def pick(self, number):
        bookings = list(self.bench.books.bookings.values())
        return bookings[number % len(bookings)]

    has_bookings = precondition(lambda self: self.bench.books.bookings)

    @rule(
        holder=st.sampled_from(["x", "y", 1, 2]),
        depths=st.sampled_from([(1, 1), (16, 48), (64, 192), (256, 768), (100, 2000)]),
        block_size=st.sampled_from([64, 4096, 16384]),
        flags=st.fixed_dictionaries(dict.fromkeys(("pooled", "fallback", "will_confirm"), st.booleans())),
        named=st.sampled_from([None, "a", "b"]),
        count=st.integers(1, 4),
    )
    def open(self, holder, depths, block_size, flags, named, count):
        ttl_seconds = 30 if isinstance(holder, str) else None
        for _ in range(count):
            self.bench.open(
                holder,
                None,
                ttl_seconds,
                send_wr=depths[0],
                recv_wr=depths[1],
                block_size=block_size,
                device=named,
                **flags,
            )

    @has_bookings
    @rule(number=picks, rounded=st.sampled_from([None, 4096]))
    def confirm(self, number, rounded):
        with contextlib.suppress(Conflict):
            self.bench.confirm(self.pick(number), send_wr=rounded)

    @has_bookings
    @rule(number=picks, report=reports)
    def refuse(self, number, report):
        with contextlib.suppress(Conflict):
            self.bench.refuse(self.pick(number), **report)

    @has_bookings
    @rule(number=picks)
    def retry(self, number):
        with contextlib.suppress(Conflict):
            self.bench.broker.retry(self.pick(number))

    @has_bookings
    @rule(number=picks)
    def fetch_slabs(self, number):
        booking = self.pick(number)
        for run in booking.holding.runs:
            run[0].fetched = booking.holder.pid is not None

    @has_bookings
    @rule(number=picks)
    def close(self, number):
        self.bench.broker.close(self.pick(number))

    @rule(pid=st.sampled_from([1, 2]))
    def exit(self, pid):
        self.bench.broker.holder_exited(self.bench.holder(pid))

    @rule(seconds=st.sampled_from([1, 6, 20]))
    def wait(self, seconds):
        self.bench.advance(seconds)

    @rule(name=st.sampled_from("ab"), fault=faults)
    def inject(self, name, fault):
        with contextlib.suppress(Conflict):
            self.bench.fault(name, **fault)

    @invariant()
    def the_books_add_up_within_their_budgets(self):
        self.bench.audit()
        assert all(holder.account.locked_bytes <= MEMLOCK_BYTES for holder in self.bench.books.holders.values())
        for booking in self.bench.books.bookings.values():
            if booking.is_grant:
                grant = self.bench.show(booking)
                assert (grant.reason is not None) == (grant.transport == "tcp")

    def teardown(self):
        for pid in (1, 2):
            self.bench.broker.holder_exited(self.bench.holder(pid))
        self.bench.advance(31)
        self.bench.assert_empty()


TestBooks = Books.TestCase
TestBooks.settings = settings(max_examples=100, stateful_step_count=50, derandomize=True, deadline=None, database=None)
