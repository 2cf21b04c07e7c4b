from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdmad.policy.credits import Credits, credits_for

ACTIONS = st.lists(
    st.tuples(st.sampled_from(["bind", "invalidate", "succeed", "fail", "flush", "cancel"]), st.integers(0, 99)),
    max_size=60,
)


def run(kind_of_credits, total, actions):
    asked, started, cancelled = [], [], []
    credits = kind_of_credits(total, started.append)
    completed = set()

    def in_flight():
        return [ticket for ticket in started if ticket not in completed]

    def complete(ticket):
        completed.add(ticket)
        credits.complete(ticket)

    for action, pick in actions:
        if action in ("bind", "invalidate"):
            asked.append((action, len(asked)))
            credits.ask(asked[-1])
        elif action == "cancel" and asked:
            ticket = asked[pick % len(asked)]
            if credits.withdraw(ticket):
                cancelled.append(ticket)
        elif flying := in_flight():
            for ticket in flying if action == "flush" else [flying[pick % len(flying)]]:
                complete(ticket)
        assert credits.free + len(in_flight()) == total
    while flying := in_flight():
        complete(flying[0])
    assert started == [ticket for ticket in asked if ticket not in cancelled], (
        "a waiter never woke, or woke out of turn"
    )
    assert credits.free == total


def check(kind_of_credits):
    seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None, report_multiple_bugs=False)
    seeded(given(st.integers(1, 6), ACTIONS)(lambda total, actions: run(kind_of_credits, total, actions)))()


def test_credits_add_up_and_every_waiter_finishes_in_order():
    check(Credits)


class SplitAsRdsDid(Credits):
    """Each kind has its own half of the count, and every completion refills the invalidations' half."""

    def __init__(self, total, start):
        super().__init__(total, start)
        self.halves = Counter(bind=total, invalidate=total)

    def _serve(self):
        while self.free and self.waiting and self.halves[kind := next(iter(self.waiting))[0]]:
            self.halves[kind] -= 1
            ticket, _ = self.waiting.popitem(last=False)
            self.free -= 1
            self.in_flight.add(ticket)
            self._start(ticket)

    def complete(self, ticket):
        self.halves["invalidate"] += 1
        super().complete(ticket)


def test_the_property_catches_the_fault_that_rds_had():
    with pytest.raises(AssertionError, match="a waiter never woke"):
        check(SplitAsRdsDid)


def test_the_count_is_a_share_of_the_send_queue():
    assert [credits_for(depth) for depth in (1, 3, 4, 16, 64, 256)] == [0, 0, 1, 1, 4, 16]
