from collections import Counter

import pytest

from rdmad.policy.budget import Budget
from rdmad.policy.credits import Credits
from rdmad.policy.mad_queue import MadQueue
from rdmad.policy.pool import Slab
from rdmad.policy.quotas import Quota
from rdmad.policy.shares import Shares
from tests.simulation import hog
from tests.simulation.world import simulate


def test_the_world_holds_and_converges():
    done = simulate(1, 40_000)
    wanted = (
        "_inject",
        "_reload",
        "_restart",
        "_live_a_connection",
        "refused",
        "spares taken",
        "elastic",
        "hog turned down",
    )
    assert not [each for each in wanted if not done[each]]


def test_beside_a_user_who_takes_all_that_they_can_the_next_and_root_get_theirs():
    turned_down = sum(map(hog.simulate, range(16)), Counter())
    assert turned_down.keys() == {"holder", "offer", "grant", "spares", "pin", "report", "listener"}


def test_without_shares_the_hog_shuts_the_next_user_out(monkeypatch):
    monkeypatch.setattr(Shares, "most_for", lambda shares, owner, limit: limit - shares.total + shares.held_by(owner))
    with pytest.raises(AssertionError, match="the next user got no"):
        hog.simulate(0)


def forgetful_take(slab, count):
    slab.free_blocks -= count
    return [(slab, 0, count)]


@pytest.mark.parametrize(
    ("owner", "name", "fault", "words"),
    [
        (Slab, "take", forgetful_take, "two owners|freed twice"),
        (Budget, "refusal", lambda *_, **__: None, "quota was passed"),
        (Credits, "complete", lambda credits, ticket: credits.in_flight.remove(ticket), "credits do not add up"),
        (MadQueue, "deliver", lambda queue, message: queue.offer((9, b""), message.mad), "timed-out send was lost"),
        (Quota, "share_of", lambda quota, who: quota, "jobs are mixed up"),
    ],
    ids=[
        "a block given twice",
        "no budget",
        "a lost credit",
        "a timeout treated as an arrival",
        "one quota for all jobs",
    ],
)
def test_it_catches_a_planted_fault_and_names_its_seed(monkeypatch, owner, name, fault, words):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((AssertionError, RuntimeError), match=words) as raised:
        simulate(1, 40_000)
    assert "Seed 1." in raised.value.__notes__[0]
