"""python -m tests.fuzz TARGET FOLDER [libFuzzer's flags]. The folder keeps the corpus, and any input that fails."""

import contextlib
import logging
import random
import sys
from pathlib import Path

import atheris

from tests.fuzz.mutate import mutate_json

with atheris.instrument_imports(include=["rdmad"]):
    from tests.fuzz.targets import TARGETS, running

JSON_SEPARATORS = {"varlink": b"\0", "handshake": b"\n"}

if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: {__doc__}\nTargets: {', '.join(TARGETS)}")
program, name, folder, *flags = sys.argv
corpus = Path(folder, name)
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(TARGETS[name][1]):
    (corpus / f"seed-{number}").write_bytes(seed)


def mutate(data, max_size, seed):
    if name in JSON_SEPARATORS and seed % 4:
        with contextlib.suppress(ValueError, RecursionError):
            return mutate_json(data, JSON_SEPARATORS[name], TARGETS[name][1], random.Random(seed))[:max_size]
    return atheris.Mutate(data, max_size)


logging.disable(logging.WARNING)
with running(name) as run:
    # libFuzzer replays files only if it is given no folder.
    folders = [str(corpus)] if all(flag.startswith("-") for flag in flags) else []
    arguments = [program, *folders, f"-artifact_prefix={corpus}-", "-timeout=30", *flags]
    atheris.Setup(arguments, run, custom_mutator=mutate)
    atheris.Fuzz()
