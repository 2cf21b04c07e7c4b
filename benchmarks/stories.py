"""Joining the stories of a job's nodes. They are made up by the simulation of a fleet."""

import time
from functools import partial

from benchmarks.harness import Line
from rdmad.diagnosis.blame import blame
from tests.simulation.fleet import FAULTS, Run


def _join_ms(answers):
    started = time.process_time()
    assert blame(answers).culprit
    return (time.process_time() - started) * 1e3


def lines():
    seed = FAULTS.index("cable")  # Every rule is tried before this one is found.
    many, few = (partial(_join_ms, Run(seed, count).answers()) for count in (1000, 100))
    yield Line("Joining 1,000 stories, against 100", "ms", many, few, 15, 11)
