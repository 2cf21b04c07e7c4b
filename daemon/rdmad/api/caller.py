"""Who is calling, on either front."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from rdmad.api.service import Service
from rdmad.api.turns import Lane, ReadingTurns
from rdmad.broker.processes import Peer
from rdmad.broker.records import Client, Holder, Run
from rdmad.policy.rights import Rights, Standing
from rdmad.protocol.errors import Conflict, Forbidden

RowT = TypeVar("RowT")
ItemT = TypeVar("ItemT")


@dataclass(slots=True)
class Caller:
    peer: Peer | None  # None over HTTP
    rights: Rights
    is_gone: Callable[[], bool]
    turns: ReadingTurns
    lane: Lane
    # The socket front sends these with the reply, and then closes them.
    descriptors: list[int] = field(default_factory=list)
    # The socket front calls this if the reply cannot be delivered.
    undo: Callable[[], object] | None = None
    attached: Client | None = None
    run: Run | None = None  # The socket front ends it with the socket.

    @property
    def is_administrator(self) -> bool:
        return self.rights.standing is Standing.ADMINISTRATOR

    async def process(self, service: Service, *, fresh: bool = False) -> Holder:
        if not self.peer:
            raise Forbidden("this is only for holders on the socket")
        return await service.processes.holder(self.peer, fresh=fresh)

    def client(self) -> Client | None:
        """The one that this socket has attached as. Nobody would free what it took after its end."""
        if self.attached and self.attached.has_ended:
            raise Conflict(f"client {self.attached.id} has ended")
        return self.attached

    def require_owner(self, holder: Holder, what: str) -> None:
        """Not even root may act for a process: its blocks may lie under a live QP."""
        if not (self.peer.owns(holder) if self.peer else holder.pid is None):
            raise Forbidden(f"{what} belongs to another holder")

    async def turn(self) -> None:
        """For a read that has waited for something, and now has work to do."""
        await self.turns.take(self.lane)

    async def sifted(self, rows: Iterable[RowT], convert: Callable[[RowT], ItemT | None]) -> list[ItemT]:
        """What is not None, worked out a turn at a time. The rows may change meanwhile."""
        found = []
        for row in list(rows):
            if self.turns.is_over:
                await self.turn()
            if (item := convert(row)) is not None:
                found.append(item)
        return found
