"""Inline data, with pyverbs as a second witness."""

import json
import subprocess
from pathlib import Path

import pytest

from rdmad.devices.probe import MAX_INLINE_PROBED
from rdmad.verbs.profiles import profile_of
from tests.support.pairs import epoch_of, exchange, pair

SYSTEM_PYTHON = Path("/usr/bin/python3")
NO_PYVERBS = "pyverbs is missing; on Debian: apt-get install python3-pyverbs"


def test_a_qp_has_the_inline_size_asked_or_fails_and_the_probe_found_the_same_limit(daemon, device):
    probed = daemon.get(f"/v1/devices/{device}")
    if profile_of(probed["driver"]).ignores_inline:
        pytest.skip("this driver ignores the ask, so it is not probed")
    if not SYSTEM_PYTHON.exists():
        pytest.skip(NO_PYVERBS)
    command = [SYSTEM_PYTHON, "-I", Path(__file__).with_name("pyverbs_inline.py"), device, str(MAX_INLINE_PROBED)]
    done = subprocess.run(command, capture_output=True, text=True)
    if "No module named 'pyverbs'" in done.stderr:
        pytest.skip(NO_PYVERBS)
    assert done.returncode == 0, done.stderr
    made = {asked: got for asked, got in enumerate(json.loads(done.stdout)) if got is not None}
    assert {asked: got for asked, got in made.items() if got < asked} == {}
    assert list(made) == list(range(probed["max_inline"] + 1))


async def test_an_ask_above_the_limit_is_lowered_to_a_size_that_works(daemon, device, address):
    limit = daemon.get(f"/v1/devices/{device}")["max_inline"]
    async with pair(address, device=device, inline=limit + 1) as (near, far):
        for size in range(max(0, limit - 40), limit + 2):
            await exchange(near, far, bytes([size % 256]) * size)
        assert [(end.transport, end.grant.inline) for end in (near, far)] == [("rdma", limit)] * 2
        assert epoch_of(near) == 1, "the first QP should have carried them all"
