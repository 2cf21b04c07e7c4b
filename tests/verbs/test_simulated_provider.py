import contextlib
import errno

import pytest

from rdmad.verbs.interface import Access, Caps, Status
from rdmad.verbs.profiles import PROFILES
from rdmad.verbs.simulated.context import Context
from tests.support.verbs_contract import VerbsContract


@pytest.mark.parametrize("profile", ["mlx5", "rxe"])
class TestSimulated(VerbsContract):
    @pytest.fixture
    def context(self, profile):
        with contextlib.closing(Context(PROFILES[profile])) as context:
            yield context

    @pytest.fixture
    def address(self):
        return 0, 1, bytes(16)

    def test_only_some_drivers_enforce_a_windows_bounds(self, wire, window, profile):
        region = wire.b.bindable_region
        wire.b.qp.post_bind(window, region, region.address, 100, Access.REMOTE_WRITE, 5)
        assert wire.status(wire.b) == Status.SUCCESS
        expected = {"mlx5": Status.REM_ACCESS_ERR, "rxe": Status.SUCCESS}[profile]
        assert wire.write(region.address + 200, window.rkey) == expected

    def test_unsignalled_sends_keep_their_slots(self, wire):
        for slot in range(wire.a.qp.caps.send_wr):
            wire.b.qp.post_receives(slot % 8, 1)
            wire.a.qp.post_sends(slot % 8, 1, 1, None, inline=False)
            wire.completions(wire.b, 1)
        with pytest.raises(OSError, match="send queue is full"):
            wire.a.qp.post_sends(0, 1, 1, None, inline=False)


@pytest.mark.parametrize(
    ("profile", "asked", "depth", "inline", "ring_kib"),
    [
        ("mlx5", Caps(100, 1, 0), 128, 60, 32),
        ("mlx5", Caps(128, 1, 64), 204, 124, 64),
        ("mlx5", Caps(100, 1, 0, send_sge=30), 186, 508, 128),
        ("mlx5", Caps(8192, 1, 0), 8192, 60, 2048),
        ("mlx5", Caps(2048, 1, 828), 2048, 828, 2048),
        ("rxe", Caps(16, 1, 0), 31, 16, 8),
        ("rxe", Caps(128, 1, 512), 255, 512, 256),
        ("mlx4", Caps(100, 1, 0), 223, 0, 16),
        ("irdma", Caps(4063, 1, 101, send_sge=8), 4063, 101, 1024),
        ("mana", Caps(100, 1, 999), 100, 999, 8),
        ("rdmavt", Caps(64, 1, 16), 64, 0, 9),
    ],
)
def test_each_driver_rounds_in_its_own_way(profile, asked, depth, inline, ring_kib):
    granted = PROFILES[profile].granted(asked)
    assert (granted.send_wr, granted.inline) == (depth, inline)
    assert PROFILES[profile].rings(asked)[0].size_bytes == ring_kib << 10


@pytest.mark.parametrize(
    ("profile", "asked", "error"),
    [
        ("mlx5", Caps(8193, 1), errno.EINVAL),
        ("mlx5", Caps(1, 1, 829), errno.EINVAL),
        ("rxe", Caps(1, 1, 513), errno.EINVAL),
        ("rxe", Caps(1, 1, send_sge=33), errno.EINVAL),
        ("irdma", Caps(1, 1, 102), errno.EINVAL),
        ("efa", Caps(1, 1), errno.EOPNOTSUPP),
    ],
)
def test_each_driver_refuses_with_its_own_errno(profile, asked, error):
    with pytest.raises(OSError) as raised:
        PROFILES[profile].granted(asked)
    assert raised.value.errno == error
