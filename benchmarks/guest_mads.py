"""How fast MADs are taken from the kernel's queue. It is filled first, so that the sender is not what is measured."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv6Address

from benchmarks.harness import Line
from rdmad.host.umad import Address, UmadFile, bindings
from tests.support.daemon import Daemon
from tests.support.mads import RestQueue, mad

DEVICE, OURSELVES = "rxe0", Address(0, IPv6Address("::ffff:192.0.2.1").packed, 1, 0, False)
MADS = 5000
OUR_CLASS, BARE_CLASS, TRAP, LAST = 0x09, 0x0A, 5, 3


def fill(sender, mgmt_class):
    agent = sender.register(mgmt_class, 1, None, rmpp=False)
    for number in range(MADS):
        sender.send(agent, mad(mgmt_class, TRAP if number < MADS - 1 else LAST, number), OURSELVES, 0)
    sender.unregister(agent)
    time.sleep(0.2)


def daemon_rate(daemon, sender):
    queue = RestQueue(daemon, device=DEVICE, mgmt_class=OUR_CLASS)
    finish_line = RestQueue(daemon, device=DEVICE, mgmt_class=OUR_CLASS, methods=[LAST])
    daemon.process.send_signal(signal.SIGSTOP)
    fill(sender, OUR_CLASS)
    with ThreadPoolExecutor(1) as thread:
        last = thread.submit(finish_line.receive, wait_seconds=8)
        time.sleep(0.1)
        started = time.perf_counter()
        daemon.process.send_signal(signal.SIGCONT)
        assert last.result()
        took = time.perf_counter() - started
    queued = queue.state()["queued"]
    queue.close()
    finish_line.close()
    return queued / took / 1000


def bare_rate(sender):
    ffi, umad = bindings()
    with contextlib.closing(UmadFile(DEVICE, 1)) as file:
        file.register(BARE_CLASS, 1, TRAP, rmpp=False)
        fill(sender, BARE_CLASS)
        buffer, length, receive, descriptor = (
            ffi.new("char[320]"),
            ffi.new("int *", 256),
            umad.umad_recv,
            file._descriptor,
        )
        view, taken = ffi.buffer(buffer), []
        started = time.perf_counter()
        while receive(descriptor, buffer, length, 0) >= 0:
            taken.append(view[:])
        return len(taken) / (time.perf_counter() - started) / 1000


def lines():
    with Daemon(simulate=False, token="benchmark") as daemon, contextlib.closing(UmadFile(DEVICE, 1)) as sender:
        ours, theirs = (lambda: daemon_rate(daemon, sender)), (lambda: bare_rate(sender))
        yield Line("Guest: MADs taken in", "k/s", ours, theirs, 0.5, 0.9, higher_is_better=True)
