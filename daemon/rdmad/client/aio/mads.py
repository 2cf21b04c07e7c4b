"""Management datagrams, through the daemon's bounded queues."""

import asyncio
import base64
import contextlib
import secrets
from collections import deque
from typing import Any, Self, Unpack

from rdmad.client.aio.options import MadOptions
from rdmad.client.buffers import Buffer, outgoing_bytes
from rdmad.protocol.errors import NotFound
from rdmad.protocol.mads import Mad, MadQueueState, Mads
from rdmad.runtime import forks
from rdmad.runtime.daemon_socket import DaemonSocket, NoDaemon
from rdmad.runtime.locations import daemon_sockets

# Few, so that the backlog stays in the daemon's queue, where it is bounded and counted.
MADS_PER_CALL = 256
WAIT_PER_CALL_SECONDS = 5


class MadSubscription:
    """Made by `rdmad.subscribe_mads`."""

    def __init__(
        self, paths: tuple[str, ...], socket: DaemonSocket, subscription_id: str, lifeline: int | None
    ) -> None:
        self.id = subscription_id
        self._paths = paths
        # Receiving waits, so it has a socket of its own.
        self._receiving_socket = socket
        self._lifeline = lifeline
        self._socket: DaemonSocket | None = None
        self._calling = asyncio.Lock()
        self._fetch: asyncio.Task[None] | None = None
        self._fetched: deque[Mad] = deque()
        self._is_closed = False

    async def _call(self, method: str, **parameters: object) -> dict[str, Any]:
        self._receiving_socket.require_own()
        async with self._calling:
            if self._is_closed and method != "CloseMadQueue":
                raise NotFound("the subscription is closed")
            if not self._socket or not self._socket.is_open:
                self._close_socket()
                self._socket = DaemonSocket(self._paths)
            return await self._socket.call(method, {"id": self.id, **parameters})

    def _close_socket(self) -> None:
        if self._socket:
            self._socket.close()

    async def send(
        self, mad: Buffer, lid: int = 0, *, gid: str | None = None, timeout_ms: int = 1000, service_level: int = 0
    ) -> None:
        """The answer to a request, or its timeout, comes through `receive` under the same transaction id."""
        encoded = base64.b64encode(outgoing_bytes(mad)).decode()
        await self._call("SendMad", mad=encoded, lid=lid, gid=gid, timeout_ms=timeout_ms, service_level=service_level)

    async def _fetch_some(self) -> None:
        try:
            wanted = {"id": self.id, "max": MADS_PER_CALL, "wait_seconds": WAIT_PER_CALL_SECONDS}
            self._fetched += Mads.model_validate(await self._receiving_socket.call("ReceiveMads", wanted)).items
        finally:
            self._fetch = None

    async def receive(self) -> Mad:
        """The next MAD. A cancelled call loses nothing. Raises EOFError once the subscription is closed."""
        self._receiving_socket.require_own()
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
        if self._is_closed or self._receiving_socket.is_inherited:
            return
        self._is_closed = True
        if self._fetch:
            self._fetch.cancel()
        self._receiving_socket.close()
        try:
            with contextlib.suppress(NoDaemon, NotFound):
                await self._call("CloseMadQueue")
        finally:
            self._close_socket()
            if self._lifeline is not None:
                forks.close(self._lifeline)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()


async def subscribe_mads(device: str | None, mgmt_class: int, **request: Unpack[MadOptions]) -> MadSubscription:
    """Subscribes to a class of MADs. `request` takes `port`, `class_version`, `methods`, `max_messages` and `pkey`."""
    paths = daemon_sockets()
    with contextlib.ExitStack() as unless_it_works:
        socket = unless_it_works.enter_context(contextlib.closing(DaemonSocket(paths)))
        # As a client of its own, so that it ends with an exec, whatever the process's connections do.
        if (lifeline := await socket.attach(secrets.token_hex(8))) is not None:
            unless_it_works.callback(forks.close, lifeline)
        reply = await socket.call("OpenMadQueue", {"device": device, "mgmt_class": mgmt_class, **request})
        unless_it_works.pop_all()
    return MadSubscription(paths, socket, reply["subscription"]["id"], lifeline)
