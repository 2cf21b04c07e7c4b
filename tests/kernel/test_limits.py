"""Refusals by the kernel itself, as a program meets them through the library."""

import contextlib
import mmap
import os
import resource
from pathlib import Path

import pytest

import rdmad
from rdmad.protocol.connections import SLAB_BYTES
from rdmad.verbs import ibverbs
from rdmad.verbs.interface import Access
from tests.support.daemon import eventually, rungs
from tests.support.holders import Forked, echo_server, echoed

CGROUPS = Path("/sys/fs/cgroup")
NOBODY = 65534


@pytest.fixture
def connect(daemon, device, address):
    """To a server in another process, which none of the limits bind."""
    with echo_server(address, device=device) as port:
        yield lambda **request: rdmad.connect(address, port, device=device, **request)


def set_soft_limit(which, value):
    resource.setrlimit(which, (value, resource.getrlimit(which)[1]))


def test_enomem_walks_the_ladder_to_a_smaller_connection_that_works(connect):
    async def holder():
        # The first connection loads libraries and starts a thread, which no smaller rung would make room for.
        async with await connect(block_size=64):
            for spare_mib in (64, 48, 32, 24, 16, 12, 8):
                mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
                set_soft_limit(resource.RLIMIT_AS, mapped_bytes + (spare_mib << 20))
                async with await connect(send_wr=16384, recv_wr=2048, inline=512, block_size=64) as connection:
                    grant = await echoed(connection)
                if any(refused == "no_memory" for *_, refused in rungs(grant)):
                    break
            yield grant

    with Forked(holder) as child:
        grant = next(child)
    ladder = rungs(grant)
    assert [rung[:2] for rung in ladder] == [(16384 >> step, 2048 >> step) for step in range(len(ladder))]
    assert [rung[2] for rung in ladder[-2:]] == ["no_memory", None]
    assert (grant["transport"], grant["send_wr"], grant["recv_wr"]) == ("rdma", *ladder[-1][:2])
    assert "create_qp failed with ENOMEM" in grant["detail"]


@pytest.fixture
def cgroup(in_guest, device):
    (CGROUPS / "cgroup.subtree_control").write_text("+rdma")
    folder = CGROUPS / "rdmad-test"
    folder.mkdir()
    yield folder
    # Linux 6.12 keeps a removed cgroup's limits in the device's list, and trips over them when the device goes.
    (folder / "rdma.max").write_text(f"{device} hca_handle=max hca_object=max")
    folder.rmdir()


# A PD and a slab's region, and then a CQ and a QP for each connection.
@pytest.mark.parametrize(("limit", "fitting"), [("hca_object=6", 2), ("hca_object=7", 2), ("hca_handle=0", 0)])
def test_a_cgroup_limit_goes_to_tcp_without_halving(cgroup, connect, device, limit, fitting):
    (cgroup / "rdma.max").write_text(f"{device} {limit}")

    async def holder():
        (cgroup / "cgroup.procs").write_text("0")
        connections = [await connect(send_wr=64, recv_wr=192, block_size=256) for _ in range(fitting + 1)]
        yield [await echoed(connection) for connection in connections]

    with Forked(holder) as child:
        *granted, refused = next(child)
        in_use = (cgroup / "rdma.current").read_text()
    assert [grant["transport"] for grant in granted] == ["rdma"] * fitting
    assert (refused["transport"], refused["reason"]) == ("tcp", "cgroup_limit"), refused["detail"]
    assert rungs(refused) == [(64, 192, "cgroup_limit")]
    assert f"hca_object={6 if fitting else 0}" in in_use, "the failed attempt should have left nothing"


@pytest.fixture
def become_ordinary(daemon):
    """For a child to call. The kernel holds root to no memlock limit."""

    def become_ordinary(memlock_bytes):
        set_soft_limit(resource.RLIMIT_MEMLOCK, memlock_bytes)
        if not os.getuid():
            os.setgid(NOBODY)
            os.setuid(NOBODY)

    if not os.getuid():
        for path in (daemon.folder, daemon.socket):
            os.chown(path, -1, NOBODY)
        daemon.folder.chmod(0o710)
    return become_ordinary


@pytest.mark.parametrize(
    ("limit_bytes", "transport", "ladder"),
    [
        (3 << 20, "rdma", [(256, 768, "memlock"), (128, 384, None)]),
        (64 << 10, "tcp", [(256 >> step, 768 >> step, "memlock") for step in range(5)]),
    ],
)
def test_an_ordinary_user_gets_what_fits_the_memlock_limit(connect, become_ordinary, limit_bytes, transport, ladder):
    async def holder():
        become_ordinary(limit_bytes)
        yield await echoed(await connect(send_wr=256, recv_wr=768))

    with Forked(holder) as child:
        grant = next(child)
    assert (grant["transport"], rungs(grant)) == (transport, ladder), grant["detail"]
    assert str(limit_bytes) in grant["detail"]


def test_memlock_is_named_when_memory_outside_the_books_has_used_it_up(daemon, device, connect, become_ordinary):
    index = daemon.get(f"/v1/devices/{device}")["index"]

    async def holder():
        become_ordinary(3 << 20)
        with contextlib.closing(ibverbs.Context(index)) as context:
            region = context.register(memoryview(mmap.mmap(-1, SLAB_BYTES)), Access.LOCAL_WRITE)
            yield await echoed(await connect())
            region.close()
            yield await echoed(await connect())

    with Forked(holder) as child:
        refused, granted = next(child), next(child)
    assert (refused["transport"], refused["reason"]) == ("tcp", "memlock"), refused["detail"]
    assert granted["transport"] == "rdma", granted["detail"]


def test_a_buffer_past_the_memlock_limit_is_refused_at_once_or_told_of(daemon, device, connect, become_ordinary):
    index = daemon.get(f"/v1/devices/{device}")["index"]

    async def holder():
        become_ordinary(8 << 20)
        large, fitting = mmap.mmap(-1, 256 << 20), mmap.mmap(-1, 4 << 20)
        with pytest.raises(rdmad.Refused) as by_the_books:
            await rdmad.register(large, device=device)
        async with await connect() as connection, connection.expose(large) as window:
            with contextlib.closing(ibverbs.Context(index)) as context:
                outside_the_books = context.register(memoryview(fitting), Access.LOCAL_WRITE)
                with pytest.raises(rdmad.Refused) as by_the_kernel:
                    await connection.expose(fitting, require_one_sided=True)
                outside_the_books.close()
            yield by_the_books.value.reason, window.one_sided, by_the_kernel.value.reason

    with Forked(holder) as child:
        assert next(child) == ("memlock", False, "memlock")
        assert daemon.get(f"/v1/holders/pid:{child.pid}")["pins_refused"] == 3


def test_killing_a_holder_empties_its_books(daemon, connect):
    async def holder():
        connections = [await connect() for _ in range(3)]
        async with connections[0].expose(bytearray(10_000), writable=True):
            yield [(await echoed(connection))["transport"] for connection in connections]

    def books():
        return daemon.get(f"/v1/holders?holder=pid:{child.pid}")["items"]

    with Forked(holder) as child:
        assert next(child) == ["rdma"] * 3
        (held,) = books()
        assert (held["connections"], held["registered_bytes"]) == (3, 10_000)
        assert 3 << 20 <= held["used_bytes"] <= 7 << 20  # With up to four spare QPs.
        child.kill()
        eventually(lambda: not books())
    eventually(daemon.is_empty)
    assert held["name"] not in [use["holder"] for use in daemon.get("/v1/pool")["holders"]]
