"""The clients within one process: who they are, and when they end."""

import asyncio
import contextlib
import os
import resource
from pathlib import Path

from rdmad.broker.broker import Broker
from rdmad.broker.records import Client, Holder
from rdmad.host import lifelines, process
from rdmad.policy.shares import Shares
from rdmad.protocol.errors import Unavailable

FOLDER_NAME = "clients"
MAX_CLIENTS = 16_384
MAX_CLIENTS_PER_PROCESS = 512


class Clients:
    def __init__(self, broker: Broker, state_dir: Path | None) -> None:
        self._broker = broker
        self._state_dir = state_dir
        self._lifelines: dict[Client, int] = {}
        self._shares = Shares()
        self._endings: set[asyncio.Task[None]] = set()
        self._most = min(MAX_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        broker.on_client_end.append(self._forget)

    def _folder(self) -> Path:
        if not self._state_dir:
            raise Unavailable("the daemon has no state folder")
        return self._state_dir / FOLDER_NAME

    def _path(self, client: Client) -> Path:
        return self._folder() / f"{client.holder.pid}-{client.id}"

    def attach(self, holder: Holder, client_id: str) -> tuple[Client, int]:
        """The client, and a descriptor that keeps it alive. The caller must close that."""
        client = holder.clients.get(client_id)
        if not client and (
            not self._shares.has_room(holder.account.owner, self._most)
            or len(holder.clients) >= min(MAX_CLIENTS_PER_PROCESS, self._most // 2)
        ):
            raise Unavailable("the daemon has too many clients, in all, from this user or from this process")
        is_new, client = not client, client or Client(holder, client_id)
        try:
            if is_new:
                self._watch(client, lifelines.make(self._path(client)))
            return client, lifelines.writing_end(self._lifelines[client])
        except OSError as error:
            if is_new and not client.has_ended:
                self._broker.end_client(client)
            raise Unavailable(f"the daemon cannot watch the client: {error}") from error

    def adopt(self, holder: Holder, client_id: str) -> Client | None:
        """One from before a restart, which may have ended since. None if there is no way to tell."""
        client = Client(holder, client_id)
        try:
            lifeline = lifelines.reopen(self._path(client))
        except OSError:
            return None
        if lifelines.is_cut(lifeline):
            os.close(lifeline)
        else:
            self._watch(client, lifeline)
        return client

    def remove_stale_files(self) -> None:
        """Once all are adopted. A client that had nothing in the books just attaches anew."""
        with contextlib.suppress(OSError):
            for path in {*self._folder().iterdir()} - {*map(self._path, self._lifelines)}:
                path.unlink()

    def _watch(self, client: Client, lifeline: int) -> None:
        client.holder.clients[client.id], self._lifelines[client] = client, lifeline
        self._shares.count(client.holder.account.owner, +1)
        asyncio.get_running_loop().add_reader(lifeline, self._on_readable, client)

    def _on_readable(self, client: Client) -> None:
        if lifelines.is_cut(self._lifelines[client]):
            asyncio.get_running_loop().remove_reader(self._lifelines[client])
            self._endings.add(task := asyncio.create_task(self._end(client)))
            task.add_done_callback(self._endings.discard)

    async def _end(self, client: Client) -> None:
        # An exit is left to the holder's own end, whose event tells how much the process still had.
        if not await asyncio.to_thread(process.is_exiting, client.holder.pid or 0) and not client.has_ended:
            self._broker.end_client(client)

    def _unwatch(self, client: Client) -> None:
        lifeline = self._lifelines.pop(client)
        self._shares.count(client.holder.account.owner, -1)
        asyncio.get_running_loop().remove_reader(lifeline)
        os.close(lifeline)

    def _forget(self, client: Client) -> None:
        self._unwatch(client)
        with contextlib.suppress(OSError):
            self._path(client).unlink()

    def close(self) -> None:
        for task in self._endings:
            task.cancel()
        for client in list(self._lifelines):
            self._unwatch(client)
