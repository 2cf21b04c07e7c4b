"""Other people's programs under `rdmactl run`, with their data checked. There is no daemon."""

from pathlib import Path

import pytest

from tests.stacks.commands import STACKS, UCX, WHEELS, mpich, open_mpi, program
from tests.support.unmodified import finish, preloaded, running, succeed, under_run
from tests.systemd.programs import ADDRESS

HOSTS_COPY = Path("/usr/lib/x86_64-linux-gnu/libibverbs.so.1")


@pytest.fixture(params=["44", "65", "absent"])
def hosts_libibverbs(request):
    others = {"65": STACKS / "openmpi/lib/libibverbs.so.1", "absent": "/dev/null"}
    if other := others.get(request.param):
        succeed("mount", "--bind", other, HOSTS_COPY)
    yield
    if other:
        succeed("umount", HOSTS_COPY)


@pytest.mark.parametrize(
    ("name", "wheel", "words"), [("nixl", "nixl_cu12", "cannot be elastic"), ("pyverbs", "pyverbs", "is elastic")]
)
def test_a_wheel_with_its_own_libibverbs(hosts_libibverbs, name, wheel, words):
    provider = f"RDMAV_DRIVERS={WHEELS}/{wheel}.libs/librxe"
    alone, done = (finish("env", provider, *UCX, *more, *program(name)) for more in ([], preloaded("--max-depth", 16)))
    assert "checked" in done.stdout and words in done.stderr
    # Beside the host's libnl, NIXL's own crashes as the process exits, with or without us.
    assert done.returncode == alone.returncode


@pytest.mark.parametrize("flags", [[], ["--max-depth", 2]])
def test_mooncake(flags):
    with running(*program("mooncake", ADDRESS), env=under_run(*flags)) as peer:
        done = succeed(*program("mooncake", ADDRESS, 3, *peer.stdout.readline().split()), env=under_run(*flags))
    assert (done.stdout.count("checked"), "is elastic" in done.stderr) == (3, bool(flags))


def test_open_mpi():
    done = succeed(*open_mpi(3, prefix=preloaded("--max-depth", 16)))
    assert done.stdout.count("checked") == 6 and "cannot be elastic" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--max-depth", 16]])
def test_mpich_dies_of_its_default_sizes_alone_and_lives_under_run(flags):
    assert "checked" not in finish(*mpich(3)).stdout
    done = succeed(*mpich(3, prefix=preloaded(*flags)))
    assert done.stdout.count("checked") == 6 and "a CQ of 262144 entries on rxe0 has 32767" in done.stderr
    assert ("is elastic" in done.stderr) == bool(flags)
