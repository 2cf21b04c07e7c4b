"""Keeps the daemon's books in step with what the process holds. A daemon that is away or silent holds nothing up."""

import asyncio
import contextlib
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from rdmad.client.grants.calls import Calls
from rdmad.client.grants.holdings import Booked, Holdings
from rdmad.client.waiting import finished, spawn
from rdmad.diagnosis.classifier import refusal_of
from rdmad.protocol.base import errno_name
from rdmad.protocol.errors import Problem
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.usage import MAX_IDS_IN_ONE_CALL
from rdmad.runtime.daemon_socket import DaemonSocket, NoAnswer, NoDaemon

ResultT = TypeVar("ResultT")


async def _say_what_is_held(part: dict[str, list[Any]], is_last: bool, socket: DaemonSocket) -> dict[str, Any]:
    # A daemon that cannot tell the clients of a process apart would free the others' connections.
    return await socket.call("Reattach", {**part, "last": is_last and socket.is_attached})


class Bookkeeping:
    def __init__(self, holdings: Holdings, calls: Calls) -> None:
        self._holdings = holdings
        self._calls = calls
        self._tasks: set[asyncio.Task[Any]] = set()
        self._entering: dict[str, asyncio.Task[Problem | None]] = {}
        self._reattaching: asyncio.Task[None] | None = None
        self._has_unentered_pins = False

    def _start(self, job: Coroutine[Any, Any, ResultT]) -> asyncio.Task[ResultT | None]:
        self._calls.require_own()
        self._tasks.add(task := spawn(job))
        task.add_done_callback(self._tasks.discard)
        return task

    async def enter_pin(self, pin_id: str, device_id: str, size_bytes: int) -> None:
        """Raises the daemon's Problem. If it gives no answer, it hears of the pin when it is back."""
        if self._calls.is_silent():
            self._reattach_soon()
            return
        self._holdings.booked.add(Booked("Unpin", pin_id))
        entering = self._entering[pin_id] = self._start(self._enter_pin(pin_id, device_id, size_bytes))
        if not await finished(entering, self._calls.is_silent):
            entering.add_done_callback(lambda _: None if entering.cancelled() else self._reattach_soon())
        elif not entering.cancelled() and (problem := entering.result()):
            raise problem.with_traceback(None)

    async def _enter_pin(self, pin_id: str, device_id: str, size_bytes: int) -> Problem | None:
        try:
            await self._calls.call("Pin", {"id": pin_id, "device_id": device_id, "size_bytes": size_bytes})
        except NoAnswer:
            pass  # It may yet be entered.
        except (NoDaemon, Problem) as error:
            self._holdings.booked.discard(Booked("Unpin", pin_id))
            return error if isinstance(error, Problem) else None
        finally:
            self._entering.pop(pin_id, None)
        return None

    async def report_failed_pin(self, error_number: int, size_bytes: int) -> Refusal:
        """The daemon counts it, and may know more of the cause than the errno tells."""
        why = refusal_of(error_number, "register")

        async def report() -> None:
            nonlocal why
            with contextlib.suppress(NoDaemon, Problem, ValueError):
                cause = await self._calls.call(
                    "ReportPinFailure", {"errno": errno_name(error_number), "size_bytes": size_bytes}
                )
                why = Refusal(Reason(cause["reason"]), cause["detail"])

        if not self._calls.is_silent():
            await finished(self._start(report()), self._calls.is_silent)
        return why

    def unpin(self, pin_ids: list[str], deregistering: Future[None]) -> asyncio.Task[None]:
        async def in_order() -> None:
            await finished(deregistering)
            for pin_id in pin_ids:
                if entering := self._entering.get(pin_id):
                    await finished(entering)
                self._owe(Booked("Unpin", pin_id))
                self._holdings.pins.pop(pin_id, None)
                await self._release(Booked("Unpin", pin_id))

        return self._start(in_order())

    def release(self, what: Booked) -> asyncio.Task[None]:
        self._owe(what)
        return self._start(self._release(what))

    def _owe(self, what: Booked) -> None:
        if what in self._holdings.booked:
            self._holdings.owed.add(what)
            self._holdings.booked.discard(what)

    async def _release(self, what: Booked) -> None:
        self._owe(what)
        if what in self._holdings.owed:
            with contextlib.suppress(NoDaemon):
                with contextlib.suppress(Problem):
                    await self._calls.call(what.freed_by, {"id": what.id})
                self._holdings.owed.discard(what)

    async def _release_all_owed(self) -> None:
        for what in self._holdings.owed.copy():
            await self._release(what)

    def _reattach_soon(self) -> None:
        async def until_all_are_entered() -> None:
            # If the daemon has gone, its return brings a reattachment anyway.
            with contextlib.suppress(NoDaemon, Problem):
                while self._has_unentered_pins:
                    self._has_unentered_pins = False
                    await self.reattach()

        self._has_unentered_pins = True
        if not self._reattaching or self._reattaching.done():
            self._reattaching = self._start(until_all_are_entered())

    async def reattach(self) -> None:
        """Tells the daemon what has been let go of and what is still held, by every loop of the process."""
        holdings = self._holdings
        await self._release_all_owed()
        pins = {pin_id: pin for pin_id, pin in holdings.pins.copy().items() if pin_id not in self._entering}
        holdings.booked.update(Booked("Unpin", pin_id) for pin_id in pins)
        held: dict[str, list[Any]] = {
            "connections": [each.id for each in holdings.booked.copy() if each.freed_by == "Close"],
            "slabs": list(holdings.slabs),
            "pins": [
                {"id": pin_id, "device_id": adapter.device.id, "size_bytes": size_bytes}
                for pin_id, (adapter, size_bytes) in pins.items()
            ],
        }
        starts = range(0, max(1, *map(len, held.values())), MAX_IDS_IN_ONE_CALL)
        for start in starts:
            part = {name: items[start : start + MAX_IDS_IN_ONE_CALL] for name, items in held.items()}
            reply = await self._calls.use(partial(_say_what_is_held, part, start == starts[-1]))
            for slab_id in reply["released"]:
                holdings.release_slab(slab_id)
        # A buffer that was let go of meanwhile may have been entered after its Unpin.
        holdings.owed.update(Booked("Unpin", pin_id) for pin_id in pins.keys() - holdings.pins.copy().keys())
        await self._release_all_owed()

    async def close(self, seconds: float) -> None:
        """The loop's end may have cut some releases short, so they get one more chance."""

        async def finish(tasks: list[asyncio.Task[Any]]) -> None:
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._release_all_owed()

        try:
            await finished(self._start(finish(list(self._tasks))), self._calls.is_silent, seconds)
        finally:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)
