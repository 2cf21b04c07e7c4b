"""The kernel gives a dead caller's pid to another user's process."""

import grp
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.logins import Login

GROUP = 65534


def test_a_socket_gets_nothing_of_a_later_process_with_its_pid(request):
    if not request.config.getoption("in_guest"):
        pytest.skip("it sets the kernel's next pid")
    with Daemon(f'socket.group = "{grp.getgrgid(GROUP).gr_name}"') as daemon, Login(daemon, 61_001, GROUP) as first:
        (kept := first.varlink()).call("GetStatus")
        first.process.kill()
        first.process.wait()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(first.process.pid - 1))
        with Login(daemon, 61_002, GROUP) as second:
            assert second.process.pid == first.process.pid
            grant = second.varlink().call("Open")
            for method, parameters in (("Close", {"id": grant["id"]}), ("Open", {}), ("Reattach", {})):
                assert kept.ask(method, **parameters).get("error") == "io.rdmad.Broker.Forbidden"
            assert daemon.show(grant) == grant
