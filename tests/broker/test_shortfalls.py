"""The running count of connections that have less than they asked for, and the words for their reasons."""

import re
from collections import Counter

from hypothesis import settings
from hypothesis.stateful import invariant

from rdmad.diagnosis.classifier import CATALOGUE
from rdmad.protocol.reasons import Reason
from tests.broker import test_books_property
from tests.support.manual import ROOT


class Shortfalls(test_books_property.Books):
    @invariant()
    def they_are_what_the_grants_show(self):
        books, expected, working = self.bench.books, Counter(), 0
        for booking in [each for each in books.bookings.values() if each.is_grant]:
            grant = self.bench.show(booking)
            if grant.transport == "tcp":
                expected[grant.holder, "tcp"] += 1
                assert booking.walk or booking.shortfall.key[2] == grant.reason
            elif grant.state == "interrupted":
                expected[grant.holder, "interrupted"] += 1
            else:
                working += 1
                expected[grant.holder, "shrunken"] += (grant.send_wr, grant.recv_wr) != booking.wants.rung
        counted, by_kind = Counter(), Counter()
        for (holder, kind, _, _), group in books.shortfalls.groups.items():
            assert group.connections
            counted[holder.name, kind] += group.connections
            by_kind[kind] += group.connections
        assert counted == expected
        assert Counter(books.shortfalls.connections) == by_kind
        placed = sum(booked.connections for booked in books.devices.values())
        assert placed - books.shortfalls.interrupted_on_devices == working


TestShortfalls = Shortfalls.TestCase
TestShortfalls.settings = settings(test_books_property.TestBooks.settings, max_examples=50)


def test_the_manual_has_the_same_words_for_each_reason():
    manual = (ROOT / "docs/sizing.md").read_text(encoding="utf-8").partition("## Reasons for TCP")[2]
    without_links = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", manual)
    rows = re.findall(r"^\| `(\w+)` \| (.*) \| (.*) \|$", without_links, re.MULTILINE)
    assert {reason: (f"{meaning}.", f"{fix}.") for reason, meaning, fix in rows} == {
        reason: (CATALOGUE[reason].meaning, CATALOGUE[reason].fix) for reason in Reason
    }
