"""What only `rdmad.sync` has. test_transports.py runs the shared suites on it."""

import contextlib
import gc
import inspect
import json
import mmap
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import numpy
import pytest

import rdmad.sync
from tests.support.daemon import device, eventually
from tests.support.mads import mad
from tests.support.programs import output_of, running, said_by, sink


@pytest.fixture
def daemon():
    with rdmad.testing.simulated_daemon(device()) as daemon:
        yield daemon


@pytest.fixture
def faultless(start_daemon):
    """It starts much faster than one of `rdmad.testing`."""
    start_daemon(device())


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


def test_a_timeout_loses_nothing_and_sends_nothing(faultless):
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


def test_many_threads_share_one_connection(faultless):
    with pair() as (near, far), ThreadPoolExecutor(16) as threads:
        readers = [threads.submit(lambda: [far.recv(30) for _ in range(100)]) for _ in range(8)]
        list(threads.map(lambda sender: [near.send(bytes([sender, at]) * 9000) for at in range(100)], range(8)))
        got = sorted(message for reader in readers for message in reader.result())
    assert got == [bytes([sender, at]) * 9000 for sender in range(8) for at in range(100)]


def test_closing_from_one_thread_ends_the_calls_of_others(faultless):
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
        while connection.transport != "tcp" or connection.stats().unacknowledged_bytes:
            sum(range(1000))
        assert (connection.stats().failovers, connection.stats().unacknowledged_bytes) == (1, 0)


def test_a_buffer_is_the_callers_own_again_after_each_call(faultless):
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


def test_also_after_a_timeout(faultless):
    gc.disable()
    try:
        with pair() as (_, far), mmap.mmap(-1, 4096) as buffer, contextlib.suppress(TimeoutError):
            far.recv_into(buffer, timeout=0.01)
    finally:
        gc.enable()
    assert buffer.closed


def test_the_programs_code_stays_on_its_own_thread(faultless):
    def pieces():
        assert threading.current_thread() is threading.main_thread()
        yield 0, 0, 1

    with pair() as (near, far), far.expose(b"x") as window:
        near.read_many(window.token, bytearray(1), pieces())


def test_a_transposed_array_keeps_its_logical_order(faultless):
    array = numpy.arange(6).reshape(2, 3).T
    by_message, by_read = numpy.zeros_like(array), numpy.zeros_like(array)
    with pair() as (near, far), far.expose(memory := bytearray(array.nbytes), writable=True) as window:
        near.send(array)
        near.write(window.token, array)
        far.recv_into(by_message)
        near.read_into(window.token, by_read)
    assert memory == by_message.tobytes("C") == by_read.tobytes("C") == array.tobytes("C")


def test_any_exception_on_the_background_thread_reaches_the_caller(faultless):
    class Exits:
        def __iter__(self):
            raise SystemExit(3)

    with pair() as (near, far), far.expose(b"x") as window:
        with pytest.raises(SystemExit, match="3"):
            near.read_many(window.token, bytearray(1), Exits())
        assert near.read(window.token) == b"x"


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


def test_ctrl_c_ends_a_call_and_then_the_program(faultless):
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


_EXPOSES = """
import rdmad.sync
with rdmad.sync.connect("127.0.0.1", int(sys.argv[1])) as connection, connection.expose(b"x" * 4096) as window:
    connection.send(window.token)
    connection.recv()
"""
_READS_AND_IS_INTERRUPTED_AGAIN_AND_AGAIN = """
import rdmad.sync
def interrupt(number, frame):
    if "/rdmad/" in frame.f_code.co_filename:
        raise KeyboardInterrupt
with rdmad.sync.listen("127.0.0.1", 0) as listener:
    print(listener.port)
    connection, buffer = listener.accept(), bytearray(4096)
    token = connection.recv()
    connection.read(token)
    print("ready")
    input()
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.05)
    try:
        connection.read_into(token, buffer)
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
        print("interrupted")
    input()
    connection.read(token)
    print(any(buffer))
"""


def test_a_second_ctrl_c_does_not_leave_the_buffer_to_the_device(faultless):
    with running(_READS_AND_IS_INTERRUPTED_AGAIN_AND_AGAIN) as reader, running(_EXPOSES, said_by(reader)) as owner:
        for expected, sent in (("ready", signal.SIGSTOP), ("interrupted", signal.SIGCONT)):
            assert said_by(reader) == expected
            owner.send_signal(sent)
            print(file=reader.stdin, flush=True)
        assert said_by(reader) == "False"


_IS_INTERRUPTED_ALL_THE_TIME = """
import random, rdmad.sync
with rdmad.sync.listen("127.0.0.1", 0) as listener:
    with rdmad.sync.connect("127.0.0.1", listener.port) as near, listener.accept() as far:
        for number in range(3000):
            near.send(b"%d" % number)
        near.flush()
        def interrupt(number, frame):
            if "/rdmad/" in frame.f_code.co_filename:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        pauses, got, interrupts = random.Random(1), [], 0
        while got[-1:] != [2999]:
            try:
                signal.setitimer(signal.ITIMER_REAL, pauses.uniform(1e-6, 5e-4))
                got.append(int(far.recv(5)))
            except KeyboardInterrupt:
                interrupts += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
print(got == list(range(3000)), interrupts > 0)
"""


def test_ctrl_c_at_any_moment_loses_no_message(faultless):
    assert output_of(_IS_INTERRUPTED_ALL_THE_TIME) == ["True True"]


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


def test_at_exit_what_was_sent_still_arrives(faultless):
    with rdmad.sync.listen("127.0.0.1", 0) as listener:
        assert output_of(_ENDS_WITHOUT_CLOSING, listener.port) == ["connected"]
        with listener.accept(30) as connection:
            assert len(connection.recv()) == 32 << 20
            with pytest.raises(rdmad.ConnectionLost):
                connection.recv()


_ENDS_IN_A_WORKER = """
import multiprocessing, rdmad.sync
def work():
    rdmad.sync.connect("127.0.0.1", int(sys.argv[1])).send(bytes(32 << 20))
multiprocessing.get_context("fork").Process(target=work).start()
"""

_ENDS_IN_A_GENERATOR = """
import rdmad.sync
def loader():
    with rdmad.sync.connect("127.0.0.1", int(sys.argv[1])) as connection:
        yield connection.send(bytes(32 << 20))
next(suspended := loader())
"""


@pytest.mark.parametrize("program", [_ENDS_IN_A_WORKER, _ENDS_IN_A_GENERATOR], ids=["worker", "generator"])
def test_also_from_a_worker_or_a_suspended_generator(faultless, program):
    with rdmad.sync.listen("127.0.0.1", 0) as listener:
        assert output_of(program, listener.port) == []
        with listener.accept(30) as connection:
            assert len(connection.recv()) == 32 << 20


def test_a_loss_that_no_call_has_told_of_is_logged(faultless, caplog):
    with sink() as (peer, port):
        connection = rdmad.sync.connect("127.0.0.1", port)
        peer.send_signal(signal.SIGSTOP)
        connection.send(bytes(32 << 20))
    eventually(lambda: connection.closed)
    connection = None
    eventually(lambda: gc.collect() >= 0 and "may not have arrived" in caplog.text)


def test_a_timeout_bounds_close_on_a_slow_device(daemon):
    with pair() as (near, _):
        daemon.fault("sim0", "slow", stage="destroy", seconds=1.5, wait=True)
        near.close(timeout=0.2)
        assert near.grant.id in [each["id"] for each in json.load(urlopen(f"{daemon.url}/v1/connections"))["items"]]
        daemon.fault("sim0", "restore")


_USES_IT_IN_A_POOL = """
import multiprocessing, rdmad.sync
def use():
    near.send(b"from a worker")
with rdmad.testing.simulated_daemon(), rdmad.sync.listen("127.0.0.1", 0) as listener:
    with rdmad.sync.connect("127.0.0.1", listener.port) as near, multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            pool.apply_async(use).get(30)
        except rdmad.ConnectionLost as error:
            print(str(error).partition(";")[0])
    if not (child := os.fork()):
        sys.exit()
    os.waitpid(child, 0)
    with rdmad.sync.connect("127.0.0.1", listener.port) as another:
        print(another.transport)
"""


def test_a_workers_error_reaches_the_parent_and_a_childs_exit_spares_the_test_daemon():
    assert output_of(_USES_IT_IN_A_POOL) == ["this belongs to the parent process", "rdma"]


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
