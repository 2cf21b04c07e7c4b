"""`Attach`, as a program in another language would use it."""

import os
import resource

import pytest

from tests.support.daemon import device, eventually


def attach(daemon, name):
    socket = daemon.varlink()
    socket.call("Attach", client=name)
    return socket, socket.descriptors.pop()


def ids(daemon):
    return [each["id"] for each in daemon.get("/v1/connections")["items"]]


@pytest.mark.parametrize("cut", [os.close, lambda lifeline: (os.write(lifeline, b"x" * 1000), os.close(lifeline))])
def test_a_client_lives_as_long_as_its_lifeline_whatever_its_sockets_do(start_daemon, cut):
    daemon = start_daemon(device())
    (first, first_lifeline), (second, second_lifeline) = attach(daemon, "first"), attach(daemon, "second")
    again, another_lifeline = attach(daemon, "first")
    grants = [socket.call("Open")["id"] for socket in (first, again, second, daemon.varlink())]
    os.close(another_lifeline)
    second.close()
    assert ids(daemon) == grants
    cut(first_lifeline)
    eventually(lambda: ids(daemon) == grants[2:])
    assert first.ask("Open")["error"] == "io.rdmad.Broker.Conflict"
    os.close(second_lifeline)
    eventually(lambda: ids(daemon) == grants[3:])


def test_a_name_is_no_path_and_clients_are_bounded(start_daemon):
    daemon = start_daemon(device(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160)))
    socket = daemon.varlink()
    assert socket.ask("Attach", client="../books")["error"] == "org.varlink.service.InvalidParameter"
    errors = [socket.ask("Attach", client=str(number)).get("error") for number in range(12)]
    assert errors == [None] * 10 + ["io.rdmad.Broker.Unavailable"] * 2
