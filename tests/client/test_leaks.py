"""The library's grants go when it does, and nobody else's go with them."""

import asyncio
import contextlib
import os
import signal

import pytest

import rdmad
from rdmad.client.grants import session
from tests.support.daemon import device, eventually
from tests.support.pairs import exchange, pair, until
from tests.support.programs import running, said_by


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("admission.offer_seconds = 2\n" + device())


def held(daemon):
    holders = daemon.get("/v1/holders")["items"]
    counts = [sum(each[key] for each in holders) for key in ("connections", "registered_bytes")]
    return (*counts, daemon.get("/v1/mad/subscriptions")["total"])


@pytest.mark.parametrize("away", [signal.SIGKILL, signal.SIGSTOP])
def test_closed_while_the_daemon_is_away_and_then_the_loop_ends(daemon, away):
    async def talk():
        async with pair(), await rdmad.register(bytearray(100)):
            daemon.process.send_signal(away)

    asyncio.run(talk())
    daemon.process.send_signal(signal.SIGCONT)
    if away == signal.SIGKILL:
        daemon.kill()
        daemon.start()
    eventually(lambda: held(daemon) == (0, 0, 0), 20)


async def test_closed_while_the_daemon_is_away_and_then_the_loop_idles(daemon, monkeypatch):
    monkeypatch.setattr(session, "IDLE_SECONDS", 0.01)
    async with pair():
        daemon.kill()
    await asyncio.sleep(20 * session.IDLE_SECONDS)  # Long enough for a session that owed nothing to end.
    await asyncio.to_thread(daemon.start)
    await until(daemon.is_empty, 20)


_EXECS = """
async def main():
    listener = await rdmad.listen("127.0.0.1", 0)
    ends = await rdmad.connect("127.0.0.1", listener.port), await listener.accept()
    kept = await rdmad.register(bytearray(100)), await rdmad.subscribe_mads("sim0", 9)
    print("ready")
    sys.stdin.readline()
    os.execv(sys.executable, [sys.executable, "-uc", "print('new'); input()"])
asyncio.run(main())
"""


@pytest.mark.parametrize("daemon_is_away", [False, True])
def test_an_exec_frees_all_that_the_old_program_had(daemon, daemon_is_away):
    with running(_EXECS) as program:
        assert (said_by(program), held(daemon)) == ("ready", (2, 100, 1))
        if daemon_is_away:
            daemon.kill()
        print(file=program.stdin, flush=True)
        assert said_by(program) == "new"
        if daemon_is_away:
            daemon.start()
        eventually(lambda: held(daemon) == (0, 0, 0), 20)
        assert program.poll() is None


def test_a_stopped_program_keeps_its_grants_through_restarts_and_its_exit_is_told_in_full(daemon):
    with running(_EXECS) as program:
        assert said_by(program) == "ready"
        program.send_signal(signal.SIGSTOP)
        for _ in range(2):
            daemon.kill()
            daemon.start()
            assert held(daemon)[0] == 2
        events = daemon.varlink()
        events.send("Subscribe", {"all": True}, more=True)
        events.receive()
    exited = events.receive()["parameters"]["event"]
    assert (exited["kind"], exited["connections"]) == ("holder_exited", 2)
    assert not list(daemon.folder.glob("clients/*"))


async def test_the_grants_of_other_code_in_the_process_are_left_alone(daemon):
    def ids():
        return {each["id"] for each in daemon.get("/v1/connections")["items"]}

    async with pair() as ends, await rdmad.register(bytearray(100)):
        with contextlib.closing(daemon.varlink()) as other_code:
            theirs = {other_code.call("Open", will_confirm=lapses)["id"] for lapses in (False, True)}
        await until(lambda: daemon.metric("rdmad_fallbacks_total", reason="offer_lapsed"))
        await exchange(*ends)
        daemon.kill()
        await asyncio.to_thread(daemon.start)
        await until(lambda: held(daemon)[1])
        assert ids() == theirs | {end.grant.id for end in ends}
        # And the other way round.
        daemon.varlink().call("Reattach", connections=[])
        assert ids() == {end.grant.id for end in ends}


def test_a_registration_that_is_closed_on_another_loop_leaves_the_books(daemon):
    async def main():
        async with pair():
            registration = await rdmad.register(bytearray(100))
            await asyncio.to_thread(asyncio.run, registration.close())
            await until(lambda: held(daemon) == (2, 0, 0), 20)

    asyncio.run(main())


async def test_a_connect_that_is_cancelled_at_any_step_leaves_no_grant_and_no_descriptor(daemon):
    async with await rdmad.listen("127.0.0.1", 0) as listener, pair():
        before = None
        for steps in [*range(40)] * 2:
            connecting = asyncio.create_task(rdmad.connect("127.0.0.1", listener.port))
            await asyncio.sleep(steps / 4000)
            connecting.cancel()
            (outcome,) = await asyncio.gather(connecting, return_exceptions=True)
            if isinstance(outcome, rdmad.Connection):
                await outcome.close()
            before = before or len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        await until(lambda: held(daemon)[0] == 2, 20)
        await until(lambda: len(os.listdir("/proc/self/fd")) <= before + 8, 20)  # noqa: PTH208
