"""A verbs program that knows nothing of rdmad's grants, for `selftest` to run under the preload library."""

import asyncio
import ctypes
import json
import os
import sys
import time

from rdmad.cli.common import list_all
from rdmad.cli.selftest.checks import Failed
from rdmad.cli.selftest.loopback import BLOCK_BYTES, Address, Loopback
from rdmad.verbs import abi, ibverbs
from rdmad.verbs.interface import Caps

DEPTH = 128
BOOKS_SECONDS = 10
POLL_SECONDS = 0.1


async def _require_elastic_grants() -> None:
    give_up_at = time.monotonic() + BOOKS_SECONDS
    while (
        sum(each["elastic"] for each in (await list_all("ListConnections", holder=f"pid:{os.getpid()}"))["items"]) < 2
    ):
        if time.monotonic() > give_up_at:
            raise Failed("the daemon does not show the program's QPs as elastic")
        await asyncio.sleep(POLL_SECONDS)


def _run(index: int, address: Address) -> None:
    # As if it were linked in, so that the preload library comes first.
    ctypes.CDLL(abi.library_name, ctypes.RTLD_GLOBAL)
    abi.library_name = None
    with Loopback() as pair:
        context, caps = pair.keep(ibverbs.Context(index)), Caps(DEPTH, DEPTH)
        sender, receiver = pair.connect(context, address, caps)
        sender.memory[:] = os.urandom(len(sender.memory))
        sender.qp.post_sends(0, DEPTH, BLOCK_BYTES, 1, inline=False)
        pair.require_success(sender, "the last send")
        for _ in range(DEPTH):
            pair.require_success(receiver, "a receive")
        if receiver.memory != sender.memory:
            raise Failed("the messages arrived changed or out of order")
        asyncio.run(_require_elastic_grants())


if __name__ == "__main__":
    try:
        _run(int(sys.argv[1]), Address(*json.loads(sys.argv[2])))
    except (Failed, OSError) as error:
        sys.exit(str(error))
    print(DEPTH)
