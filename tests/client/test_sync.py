"""What only `rdmad.sync` has. test_transports.py runs the shared suites on it."""

import contextlib
import inspect
import mmap
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import rdmad.sync
from tests.support.daemon import device
from tests.support.mads import mad
from tests.support.programs import output_of, running, said_by, sink


@pytest.fixture
def daemon():
    with rdmad.testing.simulated_daemon(device()) as daemon:
        yield daemon


@contextlib.contextmanager
def pair(**options):
    with rdmad.sync.listen("127.0.0.1", 0, **options) as listener:
        near = rdmad.sync.connect("127.0.0.1", listener.port, **options)
        with near, listener.accept(timeout=30) as far:
            yield near, far


@pytest.mark.parametrize("name", sorted(set(rdmad.__all__) - {"testing"}))
def test_it_has_all_of_the_asyncio_library_with_the_same_arguments(name):
    theirs, ours = getattr(rdmad, name), getattr(rdmad.sync, name)
    members = [each for each in dir(theirs) if not each.startswith("_")] if inspect.isclass(theirs) else []
    calls = [(getattr(theirs, each), getattr(ours, each)) for each in members if ours is not theirs] or [(theirs, ours)]
    for awaited, blocking in [each for each in calls if inspect.isfunction(each[0])]:
        assert not inspect.iscoroutinefunction(blocking)
        wanted = [(each.name, each.kind, each.default) for each in inspect.signature(awaited).parameters.values()]
        have = [(each.name, each.kind, each.default) for each in inspect.signature(blocking).parameters.values()]
        assert have[: len(wanted)] == wanted
        assert [each[0] for each in have[len(wanted) :]] in ([], ["timeout"])


def test_a_timeout_loses_nothing_and_sends_nothing(daemon):
    with rdmad.sync.listen("127.0.0.1", 0) as listener, pytest.raises(TimeoutError):
        listener.accept(timeout=0.01)
    with pair() as (near, far):
        for timeout in (0, 0.01):
            with pytest.raises(TimeoutError):
                far.recv(timeout=timeout)
        near.send(bytes(4 << 20))
        with pytest.raises(TimeoutError):
            near.send(b"no room for this", timeout=0.1)
        near.flush()
        assert len(far.recv(timeout=0)) == 4 << 20
        near.close()
        assert list(far) == []


def test_many_threads_share_one_connection(daemon):
    with pair() as (near, far), ThreadPoolExecutor(16) as threads:
        readers = [threads.submit(lambda: [far.recv(30) for _ in range(100)]) for _ in range(8)]
        list(threads.map(lambda sender: [near.send(bytes([sender, at]) * 9000) for at in range(100)], range(8)))
        got = sorted(message for reader in readers for message in reader.result())
    assert got == [bytes([sender, at]) * 9000 for sender in range(8) for at in range(100)]


def test_closing_from_one_thread_ends_the_calls_of_others(daemon):
    with rdmad.sync.listen("127.0.0.1", 0) as listener, pair() as (near, _), ThreadPoolExecutor(2) as threads:
        accepting, reading = threads.submit(list, listener), threads.submit(list, near)
        listener.close()
        near.close()
        assert accepting.result(30) == reading.result(30) == []


def test_data_leaves_and_failover_happens_while_the_program_computes(daemon):
    with sink() as (_, port), rdmad.sync.connect("127.0.0.1", port) as connection:
        connection.send(bytes(16 << 20))
        daemon.fault("sim0", "port_down")
        # No call into the library, and no pause.
        while connection.transport != "tcp" or not connection._connection._stream.is_delivered:
            sum(range(1000))
        assert (connection.stats().failovers, connection.stats().unacknowledged_bytes) == (1, 0)


def test_a_buffer_is_the_callers_own_again_after_each_call(daemon):
    with pair() as (near, far):
        for _ in range(50):
            # Closing a mapping fails while any view of it is left.
            with mmap.mmap(-1, 4096) as exposed, mmap.mmap(-1, 4096) as local:
                with rdmad.sync.register(exposed), far.expose(exposed, writable=True) as window:
                    near.write(window.token, local)
                near.send([local, b"!"])
                with contextlib.suppress(rdmad.MessageTooLarge):
                    far.recv_into(local)
                far.recv()


def test_the_programs_code_and_warnings_stay_on_its_own_thread(daemon):
    def pieces():
        assert threading.current_thread() is threading.main_thread()
        yield 0, 0, 1

    with pair() as (near, far), far.expose(b"x") as window:
        near.read_many(window.token, bytearray(1), pieces())
        with pytest.warns(RuntimeWarning) as caught:
            near.send(numpy.zeros((2, 3)).T)
        assert [each.filename for each in caught] == [__file__]


def test_mads(daemon):
    with rdmad.sync.subscribe_mads("sim0", 9) as subscription:
        with pytest.raises(TimeoutError):
            subscription.receive(timeout=0.01)
        daemon.fault("sim0", "mad_flood", mgmt_class=9)
        subscription.send(mad(), lid=999, timeout_ms=1)
        assert [next(subscription).status for _ in range(2)] == ["received", "timed_out"]
        assert subscription.state().timeouts == 1
    assert list(subscription) == []


_IS_INTERRUPTED = """
import rdmad.sync
with rdmad.sync.connect("127.0.0.1", int(sys.argv[1])) as connection:
    try:
        print("waiting")
        connection.recv()
    except KeyboardInterrupt:
        print("interrupted")
    print(connection.recv().decode())
    connection.recv()
"""


def test_ctrl_c_ends_a_call_and_then_the_program(daemon):
    with rdmad.sync.listen("127.0.0.1", 0) as listener, running(_IS_INTERRUPTED, listener.port) as program:
        assert said_by(program) == "waiting"
        with listener.accept(30) as connection:
            program.send_signal(signal.SIGINT)
            assert said_by(program) == "interrupted"
            connection.send(b"it still works")
            assert said_by(program) == "it still works"
            program.send_signal(signal.SIGINT)
            assert program.wait(30) == -signal.SIGINT
            assert program.stdout.read().strip().endswith("KeyboardInterrupt")


_ENDS_WITHOUT_CLOSING = """
import rdmad.sync
def main():
    connection = rdmad.sync.connect("127.0.0.1", int(sys.argv[1]))
    connection.expose(bytearray(10))
    threading.Thread(target=connection.recv, daemon=True).start()
    print("connected")
    if sys.argv[2:]:
        sys.stdin.readline()
    connection.send(bytes(32 << 20))
main()
"""


def test_at_exit_what_was_sent_still_arrives(daemon):
    with rdmad.sync.listen("127.0.0.1", 0) as listener:
        assert output_of(_ENDS_WITHOUT_CLOSING, listener.port) == ["connected"]
        with listener.accept(30) as connection:
            assert len(connection.recv()) == 32 << 20
            with pytest.raises(rdmad.ConnectionLost):
                connection.recv()


def test_exit_waits_for_neither_a_frozen_peer_nor_a_hung_device(daemon):
    with sink() as (peer, port), running(_ENDS_WITHOUT_CLOSING, port, "pause") as program:
        assert said_by(program) == "connected"
        peer.send_signal(signal.SIGSTOP)
        daemon.fault("sim0", "hang")
        output, _ = program.communicate("\n", 60)
    assert (program.returncode, output.count("\n"), "may not have arrived" in output) == (0, 1, True), output


def test_a_fault_can_be_waited_for(daemon):
    with pair() as ends:
        for _ in range(5):
            for kind, transport in (("port_down", "tcp"), ("port_up", "rdma"), ("remove", "tcp"), ("restore", "rdma")):
                daemon.fault("sim0", kind, wait=True)
                assert [end.transport for end in ends] == [transport] * 2
        assert ends[0].stats().failovers == 10
