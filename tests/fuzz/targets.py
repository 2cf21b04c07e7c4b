"""The fuzz targets by name. Each takes any bytes, and raises only if it has found a bug."""

import asyncio
import contextlib

from tests.fuzz import calls, commands, peers

TARGETS = {
    "varlink": (calls.varlink, calls.SEEDS),
    "handshake": (peers.handshake, peers.HANDSHAKE_SEEDS),
    "frames": (peers.frames, peers.FRAME_SEEDS),
    "uverbs": (commands.record, commands.SEEDS),
    "tokens": (peers.tokens, peers.TOKEN_SEEDS),
}


@contextlib.contextmanager
def running(name):
    """Gives a function of bytes. It also raises what the event loop would only have logged."""
    target, _ = TARGETS[name]
    logged = []
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        loop.set_exception_handler(lambda _, context: logged.append(context))

        def run(data):
            loop.run_until_complete(target(data))
            if logged:
                raise AssertionError(logged[0]["message"]) from logged[0].get("exception")

        yield run
