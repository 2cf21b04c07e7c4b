"""A process that has made enough connections to keep spare QPs."""

import asyncio
import contextlib

from rdmad.client.grants.session import sessions
from tests.support.pairs import pair, until

MAX_NUDGES, NUDGE_SECONDS = 6, 10


def spares_of(daemon):
    return daemon.get("/v1/status")["spare_qps"]


def _ready():
    ours = [session for (loop, _), session in sessions.copy().items() if loop is asyncio.get_running_loop()]
    return sum(path.is_built for session in ours for path in session.spare_qps._paths.values())


@contextlib.asynccontextmanager
async def warmed_up(daemon, host="127.0.0.1"):
    """Gives the ends of those connections."""
    async with pair(host) as first, pair(host) as second:
        for _ in range(MAX_NUDGES):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(until(lambda: _ready() == 4), NUDGE_SECONDS)
                break
            # In a slow guest a spare may be given up, and only another connection has it made again.
            async with pair(host):
                pass
        assert _ready() == 4
        assert spares_of(daemon) >= 4  # An earlier test's may be left.
        yield [*first, *second]
