"""One socket to the daemon, which carries one call at a time."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from rdmad.protocol.errors import PROBLEMS, Error, Invalid, Problem, ProblemDetails
from rdmad.runtime import forks
from rdmad.runtime.locations import SIDE_SOCKETS
from rdmad.runtime.varlink import INTERFACE, VarlinkSocket

MAX_REPLY_BYTES = 64 << 20
# Longer than the longest wait for admission that the daemon can be set to.
ANSWER_SECONDS = 10


class NoDaemon(Error):
    """The daemon cannot be reached, or does not answer. `errno` is set if a system call said why."""

    def __init__(self, detail: str, error_number: int | None = None) -> None:
        super().__init__(detail)
        self.errno = error_number


class NoAnswer(NoDaemon):
    """The daemon is there, but hangs."""

    def __init__(self) -> None:
        super().__init__(f"rdmad gave no answer within {ANSWER_SECONDS} s")


def _connect_to(path: str) -> socket.socket:
    sock = forks.new_socket(socket.AF_UNIX)
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


def _connect(path: str) -> socket.socket:
    try:
        return _connect_to(path)
    except BlockingIOError:
        for suffix in SIDE_SOCKETS:
            with contextlib.suppress(OSError):
                return _connect_to(path + suffix)
        raise


def _problem(name: str, parameters: dict[str, Any]) -> Error:
    details = ProblemDetails.model_validate(parameters)
    if name == "org.varlink.service.InvalidParameter":
        return Invalid(details.detail, field=parameters.get("parameter"))
    if name == "org.varlink.service.MethodNotFound":
        return NoDaemon(
            f"the daemon is of an older release, which has no {parameters.get('method')}; upgrade it", errno.ENOSYS
        )
    kind = PROBLEMS.get(name.removeprefix(f"{INTERFACE}."), Problem)
    return kind(details.detail or name, field=details.field, reason=details.reason, attempts=details.attempts)


class DaemonSocket(forks.OfOneProcess):
    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__()
        forks.guard_running_loop()
        self.is_attached = False
        failures = []
        for path in paths:
            try:
                self._socket = VarlinkSocket(_connect(path), MAX_REPLY_BYTES, ANSWER_SECONDS, takes_descriptors=True)
            except OSError as error:
                failures.append((path, error))
            else:
                return
        nowhere = " or ".join(paths), failures[0][1]
        path, failure = next((each for each in failures if each[1].errno != errno.ENOENT), nowhere)
        raise NoDaemon(f"cannot reach rdmad at {path}: {failure.strerror or failure}", failure.errno)

    @property
    def is_open(self) -> bool:
        return not self._socket.ended.done()

    async def _send(self, method: str, parameters: Mapping[str, object], **flags: bool) -> None:
        name = method if "." in method else f"{INTERFACE}.{method}"
        message = to_json({"method": name, "parameters": parameters, **flags})
        try:
            await self._socket.send(message)
        except BrokenPipeError:
            pass  # It may have said why before it hung up.
        except OSError as error:
            raise NoDaemon(f"rdmad took no call: {error}") from error

    async def _receive(self) -> dict[str, Any]:
        try:
            reply = from_json(await self._socket.receive())
        except (OSError, ValueError) as error:
            raise NoDaemon(f"rdmad gave no answer: {error}") from error
        parameters: dict[str, Any] = reply.get("parameters", {})
        if "error" in reply:
            raise _problem(reply["error"], parameters)
        return parameters

    async def call(self, method: str, parameters: Mapping[str, object]) -> dict[str, Any]:
        """Raises the daemon's Problem, or NoDaemon. A call that is left unanswered closes the socket."""
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._send(method, parameters)
                return await self._receive()
        except Problem:
            raise
        except TimeoutError:
            self.close()
            raise NoAnswer from None
        except BaseException:
            self.close()
            raise

    async def fetch(self, method: str, parameters: Mapping[str, object]) -> int:
        """A call that is answered with a descriptor, which is for `forks.close`."""
        await self.call(method, parameters)
        descriptor = self._socket.take_descriptor()
        if descriptor is None:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return descriptor

    async def attach(self, client_id: str) -> int | None:
        """The client's lifeline. None if the daemon has no room for another."""
        try:
            lifeline = await self.fetch("Attach", {"client": client_id})
        except Problem:
            return None
        except OSError as error:
            self.close()  # With no lifeline, the daemon would take the client for dead.
            raise NoDaemon(f"cannot attach to rdmad: {error.strerror}", error.errno) from error
        self.is_attached = True
        return lifeline

    async def stream(self, method: str, parameters: Mapping[str, object]) -> AsyncIterator[dict[str, Any]]:
        await self._send(method, parameters, more=True)
        while True:
            yield await self._receive()

    def close(self) -> None:
        if not self.is_inherited:
            self._socket.close()
