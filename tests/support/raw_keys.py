"""A peer whose library checks nothing, so that only the device can refuse it."""

import contextlib
import time
from collections import deque

from rdmad.client.core.pieces import Columns
from rdmad.client.core.remote import Leg
from rdmad.client.rdma.one_sided import Transfer
from rdmad.verbs.interface import Access
from tests.support.daemon import PATIENCE_SECONDS
from tests.support.pairs import epoch_of, pair, path_of, until

REFUSED = "a work request failed with REM_ACCESS_ERR"


async def key_of(window, caller):
    """The address and rkey that the owner announced."""
    known = await caller._transfers._find(window.token)
    assert known.epoch == epoch_of(caller)
    return known.keys[0].address, known.keys[0].key


async def raw_write(connection, address, rkey, data):
    """Posts one RDMA write. Returns why the QP failed, or None."""
    path = path_of(connection)
    pd = path.queues.domain
    with contextlib.closing(
        path.adapter.context().register(memoryview(data), Access.LOCAL_READ, *[pd.pd] if pd else [])
    ) as source:
        leg = Leg(Columns.of([(0, 0, len(data))]), (source.address, source.lkey), address, rkey)
        transfer = Transfer(True, deque([leg]), lambda: True)
        path.one_sided.start_transfer(transfer)
        # The loop must not run, or the owner's word of its own failed QP could arrive ahead of our completion.
        give_up_at = time.monotonic() + PATIENCE_SECONDS
        if path.grant.simulated:  # There the owner's device works on the loop.
            await until(lambda: transfer.succeeded or path.failure)
        while not (transfer.succeeded or path.failure):
            assert time.monotonic() < give_up_at, "the write never completed"
            path.poll()
        await transfer.changed.until(transfer.has_ended)
    return path.failure and path.failure.detail


async def assert_no_other_peer_can_use_a_key(*address, **options):
    buffer = bytearray(4096)
    async with (
        pair(*address, **options) as (near, far),
        pair(*address, **options) as (stranger, _),
        far.expose(buffer, writable=True, require_one_sided=True) as window,
    ):
        key = await key_of(window, near)
        assert await raw_write(near, *key, b"good") is None
        assert await raw_write(stranger, *key, b"evil") == REFUSED
    assert buffer == b"good" + bytes(4092)
