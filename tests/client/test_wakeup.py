"""A reader may run right behind the callback that takes its message. A program must not be able to tell."""

import asyncio
import contextvars

import pytest
import uvloop

import rdmad
from rdmad.client.core.wire import PREFIX, Record
from rdmad.runtime.wakeup import Wakeup, run_then_wake
from tests.support.pairs import exchange, pair

NAME = contextvars.ContextVar("name", default="the callback")


async def sleeper(wakeup, seen):
    NAME.set("the task")
    await wakeup
    seen.append((NAME.get(), asyncio.current_task()))


async def test_the_task_runs_as_itself_once_the_callback_has_ended_and_before_the_loop_goes_on():
    wakeup, seen = Wakeup(), []
    task = asyncio.create_task(sleeper(wakeup, seen))
    loop = asyncio.get_running_loop()
    loop.call_soon(run_then_wake, lambda: (wakeup.wake(), seen.append(NAME.get())))
    loop.call_soon(seen.append, "the next callback")
    await task
    assert seen == ["the callback", ("the task", task), "the next callback"]


async def test_from_a_task_it_waits_its_turn():
    wakeup, seen = Wakeup(), []
    task = asyncio.create_task(sleeper(wakeup, seen))
    await asyncio.sleep(0)
    run_then_wake(wakeup.wake)
    assert not seen
    await task
    assert seen == [("the task", task)]


async def test_a_cancelled_task_stays_cancelled():
    wakeup, seen = Wakeup(), []
    task = asyncio.create_task(sleeper(wakeup, seen))
    asyncio.get_running_loop().call_soon(run_then_wake, lambda: (wakeup.wake(), task.cancel()))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not seen


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("transport", ["rdma", "tcp"])
def test_a_reader_can_stop_the_loop_and_leaves_the_connection_working(start_daemon, transport, new_loop):
    if transport == "rdma":
        start_daemon()

    async def read_and_stop(near, far):
        sending = asyncio.create_task(near.send(b"stop"))
        await far.recv()
        assert sending.done()
        raise KeyboardInterrupt

    async def open_pair():
        async with await rdmad.listen("127.0.0.1", 0) as listener:
            return await rdmad.connect("127.0.0.1", listener.port), await listener.accept()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        ends = runner.run(open_pair())
        with pytest.raises(KeyboardInterrupt):
            runner.run(read_and_stop(*ends))
        runner.run(asyncio.wait_for(exchange(*ends), 30))
        assert [end.transport for end in ends] == [transport] * 2


async def test_the_tail_of_a_long_message_is_never_taken_for_a_message(start_daemon):
    start_daemon()
    # With one receive, each segment arrives alone. The second starts with what looks like a record.
    async with pair(block_size=64, send_wr=1, recv_wr=1) as (near, far):
        message = bytes(32 - PREFIX.size) + PREFIX.pack(Record.MESSAGE, 4) + b"tail"
        await near.send(message)
        assert await far.recv() == message
