"""Management datagrams, through the daemon's bounded queues."""

import asyncio
import base64
import contextlib
from collections import deque
from typing import Any, Self

from rdmad.client.buffers import Buffer, flat_bytes
from rdmad.client.daemon_line import DaemonLine, NoDaemon
from rdmad.protocol.errors import NotFound
from rdmad.protocol.mads import Mad, MadQueueState, Mads
from rdmad.protocol.paths import daemon_sockets

# Few, so that the backlog stays in the daemon's queue, where it is bounded and counted.
MADS_PER_CALL = 256
WAIT_PER_CALL_SECONDS = 5


class MadSubscription:
    """Made by `rdmad.subscribe_mads`."""

    def __init__(self, paths: tuple[str, ...], line: DaemonLine, subscription_id: str) -> None:
        self.id = subscription_id
        self._paths = paths
        # Receiving waits, so it has a line of its own.
        self._receiving_line = line
        self._line: DaemonLine | None = None
        self._calling = asyncio.Lock()
        self._fetch: asyncio.Task[None] | None = None
        self._fetched: deque[Mad] = deque()
        self._is_closed = False

    async def _call(self, method: str, **parameters: object) -> dict[str, Any]:
        async with self._calling:
            if self._is_closed and method != "CloseMadQueue":
                raise NotFound("the subscription is closed")
            if not self._line or not self._line.is_open:
                self._close_line()
                self._line = DaemonLine(self._paths)
            return await self._line.call(method, {"id": self.id, **parameters})

    def _close_line(self) -> None:
        if self._line:
            self._line.close()

    async def send(
        self, mad: Buffer, lid: int = 0, *, gid: str | None = None, timeout_ms: int = 1000, service_level: int = 0
    ) -> None:
        """The answer to a request, or its timeout, comes through `receive` under the same transaction id."""
        encoded = base64.b64encode(flat_bytes(mad)).decode()
        await self._call("SendMad", mad=encoded, lid=lid, gid=gid, timeout_ms=timeout_ms, service_level=service_level)

    async def _fetch_some(self) -> None:
        try:
            wanted = {"id": self.id, "max": MADS_PER_CALL, "wait_seconds": WAIT_PER_CALL_SECONDS}
            self._fetched += Mads.model_validate(await self._receiving_line.call("ReceiveMads", wanted)).items
        finally:
            self._fetch = None

    async def receive(self) -> Mad:
        """The next MAD. A cancelled call loses nothing. Raises EOFError once the subscription is closed."""
        while not self._fetched and not self._is_closed:
            fetch = self._fetch = self._fetch or asyncio.create_task(self._fetch_some())
            await asyncio.wait([fetch])
            if not self._is_closed:
                fetch.result()
        if self._is_closed:
            raise EOFError("the subscription is closed")
        return self._fetched.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Mad:
        try:
            return await self.receive()
        except EOFError:
            raise StopAsyncIteration from None

    async def state(self) -> MadQueueState:
        """Depth, drops, timeouts and the noisiest sources."""
        return MadQueueState.model_validate((await self._call("GetMadQueue"))["subscription"])

    async def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._fetch:
            self._fetch.cancel()
        self._receiving_line.close()
        try:
            with contextlib.suppress(NoDaemon, NotFound):
                await self._call("CloseMadQueue")
        finally:
            self._close_line()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


async def subscribe_mads(device: str | None, mgmt_class: int, **request: Any) -> MadSubscription:
    """Subscribes to a class of MADs. `request` takes `port`, `class_version`, `methods` and `max_messages`."""
    paths = daemon_sockets()
    line = DaemonLine(paths)
    try:
        reply = await line.call("OpenMadQueue", {"device": device, "mgmt_class": mgmt_class, **request})
    except BaseException:
        line.close()
        raise
    return MadSubscription(paths, line, reply["subscription"]["id"])
