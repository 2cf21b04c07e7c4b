"""The operations as varlink methods on the Unix socket."""

import asyncio
import logging
import os
import resource
import socket
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from rdmad.api.caller import Caller
from rdmad.api.operations import OPERATIONS
from rdmad.api.service import Service
from rdmad.broker.processes import holder_name
from rdmad.host.process import peer_credentials
from rdmad.monitor.status import VERSION
from rdmad.policy.rights import Rights, Standing
from rdmad.protocol.base import Flag, Input, explain, first_invalid_field
from rdmad.protocol.errors import Invalid, Problem, Unavailable
from rdmad.runtime.varlink import INTERFACE, Oversized, VarlinkSocket
from rdmad.server import varlink_idl
from rdmad.server.lobby import Lobby
from rdmad.server.members import Members
from rdmad.server.unread import UnreadDescriptors
from rdmad.server.varlink_idl import SERVICE_INTERFACE

MAX_CALL_BYTES = 256 << 10
MAX_SOCKETS = 16_384
MAX_SOCKETS_PER_PROCESS = 1024
UNFINISHED_CALL_SECONDS = 10
UNREAD_REPLY_SECONDS = 10
ACCEPT_RETRY_SECONDS = 0.1

log = logging.getLogger(__name__)

_TOO_MANY = "the daemon has too many clients, in all, from this user or from this process"
_METHODS = {f"{INTERFACE}.{name}": each for name, each in OPERATIONS.items() if each.on_socket}


class _Subscribe(Input):
    all: Flag = False


@dataclass(slots=True)
class _Call:
    method: str
    parameters: dict[str, Any] | None = None
    oneway: bool | None = None
    more: bool | None = None

    def given(self) -> dict[str, Any]:
        """In varlink, null and absent mean the same."""
        given = self.parameters or {}
        return {name: value for name, value in given.items() if value is not None} if None in given.values() else given


_parse_call = TypeAdapter(_Call).validator.validate_json


def _reply(parameters: object) -> bytes:
    return to_json({"parameters": parameters})


def _service_error(name: str, **parameters: object) -> bytes:
    return to_json({"error": f"{SERVICE_INTERFACE}.{name}", "parameters": parameters})


def _problem(problem: Problem) -> bytes:
    if isinstance(problem, Invalid):
        return _service_error("InvalidParameter", parameter=problem.field or "", detail=problem.detail)
    return to_json({"error": f"{INTERFACE}.{type(problem).__name__}", "parameters": problem.details()})


def _introspect(call: _Call) -> bytes:
    interface, _, method = call.method.rpartition(".")
    if call.method == f"{SERVICE_INTERFACE}.GetInfo":
        interfaces = [SERVICE_INTERFACE, INTERFACE]
        return _reply({"vendor": "rdmad", "product": "rdmad", "version": VERSION, "url": "", "interfaces": interfaces})
    if call.method == f"{SERVICE_INTERFACE}.GetInterfaceDescription":
        interface = str(call.given().get("interface"))
        if interface in (INTERFACE, SERVICE_INTERFACE):
            text = varlink_idl.description() if interface == INTERFACE else varlink_idl.SERVICE_DESCRIPTION
            return _reply({"description": text})
    if interface in (INTERFACE, SERVICE_INTERFACE):
        return _service_error("MethodNotFound", method=method)
    return _service_error("InterfaceNotFound", interface=interface)


class Conversation:
    """The calls on one socket, answered one after the other."""

    def __init__(self, service: Service, sock: socket.socket, members: Members) -> None:
        self._service = service
        self._credentials = peer_credentials(sock)
        uid = self._credentials.uid
        self._owner = service.books.owner_of(uid)
        ordinary = Standing.MEMBER if members.include(uid, self._credentials.gids) else Standing.USER
        rights = Rights(Standing.ADMINISTRATOR if self._owner is None else ordinary, uid)
        self._socket = VarlinkSocket(
            sock,
            MAX_CALL_BYTES,
            UNREAD_REPLY_SECONDS,
            takes_descriptors=False,
            unfinished_seconds=UNFINISHED_CALL_SECONDS,
        )
        self._unread = UnreadDescriptors(sock)
        self._caller = Caller(None, rights, self._socket.ended.done, service.reading_turns, self._owner)

    async def serve(self, lobby: Lobby) -> None:
        service, caller, cut_off = self._service, self._caller, self._socket.close

        def leave() -> None:
            lobby.leave(cut_off)
            cut_off()

        try:
            if not lobby.enter(cut_off, self._owner, self._credentials.pid):
                await self._socket.send(_problem(Unavailable(_TOO_MANY)))
                return
            caller.peer = service.processes.greet(self._credentials)
            try:
                message = await self._socket.receive()
                lobby.has_spoken(cut_off)
                while True:
                    await service.call_turns.take(caller.lane, len(message))
                    await self._answer(message)
                    message = await self._socket.receive()
                    await self._unread.make_room()
            except Oversized as error:
                await self._socket.send(_problem(Invalid(str(error))))
        except OSError:
            pass  # It hung up, or stopped reading.
        finally:
            if caller.run:
                service.broker.runs.end(caller.run)
            if caller.peer:
                service.processes.part(caller.peer)
            self._unread.hang_up(leave)

    async def _answer(self, message: bytes) -> None:
        caller, oneway = self._caller, False
        try:
            call = _parse_call(message)
            oneway = bool(call.oneway)
            if operation := _METHODS.get(call.method):
                operation.require_standing(caller)
                if operation.is_read:
                    await caller.turns.take(caller.lane, has_begun=False)
                parameters = operation.parameters.model_validate(call.given())
                result = await operation.handler(self._service, caller, parameters)
                reply = _reply({operation.wrapper: result} if operation.wrapper else result)
            else:
                reply = await self._answer_other(call)
        except ValidationError as error:
            reply = _problem(Invalid(explain(error), field=first_invalid_field(error)))
        except Problem as problem:
            reply = _problem(problem)
        try:
            if not oneway:
                self._unread.sent += len(caller.descriptors)
                await self._socket.send(reply, caller.descriptors)
        except OSError:
            if caller.undo:
                caller.undo()
            raise
        finally:
            caller.undo = None
            while caller.descriptors:
                os.close(caller.descriptors.pop())

    async def _answer_other(self, call: _Call) -> bytes:
        if call.method != f"{INTERFACE}.Subscribe":
            return _introspect(call)
        if call.more:
            await self._stream_events(_Subscribe.model_validate(call.given()))
        return _service_error("ExpectedMore")

    async def _stream_events(self, wanted: _Subscribe) -> None:
        """It ends only with the socket."""
        task = asyncio.current_task()
        if task is None:
            raise Unavailable("events are streamed only from a task")
        holder = None if wanted.all else holder_name(self._credentials.pid)
        with self._service.books.events.subscribe(
            holder, task.cancel, self._caller.rights, self._owner
        ) as subscription:
            self._socket.ended.add_done_callback(lambda _: task.cancel())
            while True:
                events = await subscription.take()
                await self._socket.send(
                    b"\0".join(to_json({"parameters": {"event": each}, "continues": True}) for each in events)
                )


async def serve(service: Service, listeners: list[socket.socket], members: Members) -> None:
    loop = asyncio.get_running_loop()
    clients: set[asyncio.Task[None]] = set()
    # Each may take a second descriptor, for its process. The other half stay for holders, slabs and HTTP.
    most = min(MAX_SOCKETS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    lobby = Lobby(most, min(MAX_SOCKETS_PER_PROCESS, most // 2))

    async def accept_from(listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                sock, _ = await loop.sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a client on the socket: %s", error)
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            task = asyncio.create_task(Conversation(service, sock, members).serve(lobby))
            clients.add(task)
            task.add_done_callback(clients.discard)
            await asyncio.sleep(0)  # It enters the lobby before the next is let in.

    # Clients queue in the kernel until the books are whole again.
    await service.ready.wait()
    try:
        async with asyncio.TaskGroup() as group:
            for listener in listeners:
                group.create_task(accept_from(listener))
    finally:
        for task in clients:
            task.cancel()
        await asyncio.gather(*clients, return_exceptions=True)
