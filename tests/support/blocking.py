"""`rdmad.sync` dressed as the asyncio library, so that the shared suites can drive it.

Each call blocks a thread of its own. Cancelling it raises KeyboardInterrupt there, as Ctrl-C would in the main thread.
"""

import asyncio
import contextlib
import threading
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest

import rdmad.sync
from rdmad.client import background

_changed = threading.Condition()
_thread = threading.local()


class _InterruptibleGate:
    is_open = False

    def acquire(self):
        call = getattr(_thread, "call", SimpleNamespace(is_interrupted=False))
        with _changed:
            _changed.wait_for(lambda: self.is_open or call.is_interrupted)
            if call.is_interrupted:
                call.is_interrupted = False
                raise KeyboardInterrupt

    def release(self):
        with _changed:
            self.is_open = True
            _changed.notify_all()


async def _blocking(function, /, *arguments, **options):
    call, outcome = SimpleNamespace(is_interrupted=False), Future()

    def run():
        _thread.call = call
        try:
            outcome.set_result(function(*arguments, **options))
        except KeyboardInterrupt:
            outcome.cancel()
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    ended = asyncio.wrap_future(outcome)
    try:
        await asyncio.wait([ended])
    except asyncio.CancelledError:
        with _changed:
            call.is_interrupted = True
            _changed.notify_all()
    return await ended


class _Dressed:
    def __init__(self, thing):
        self._thing = thing

    def __getattr__(self, name):
        found = getattr(self._thing, name)
        return partial(_blocking, found) if callable(found) and name != "stats" else found

    async def __aenter__(self):
        return self

    async def __aexit__(self, *details):
        await _blocking(self._thing.__exit__, *details)


class _Opening:
    def __init__(self, call):
        self._call = call

    async def __aenter__(self):
        self._window = _Dressed(await self._call())
        return self._window

    async def __aexit__(self, *details):
        await self._window.__aexit__(*details)

    def __await__(self):
        return self.__aenter__().__await__()


class _Connection(_Dressed):
    def expose(self, *arguments, **options):
        return _Opening(partial(_blocking, self._thing.expose, *arguments, **options))

    async def __aiter__(self):
        while (message := await _blocking(next, self._thing, None)) is not None:
            yield message


@contextlib.asynccontextmanager
async def pair(host="127.0.0.1", *, connector=None, acceptor=None, **both):
    async with _Dressed(await _blocking(rdmad.sync.listen, host, 0, **both | (acceptor or {}))) as listener:
        near = _Connection(await _blocking(rdmad.sync.connect, host, listener.port, **both | (connector or {})))
        async with near, _Connection(await listener.accept()) as far:
            yield near, far


class OnSync:
    """For a suite's subclass."""

    pair = staticmethod(pair)

    @staticmethod
    async def register(buffer):
        return _Dressed(await _blocking(rdmad.sync.register, buffer))

    @pytest.fixture(autouse=True)
    def interruptible(self, monkeypatch):
        monkeypatch.setattr(background, "_closed_gate", _InterruptibleGate)
