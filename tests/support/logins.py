"""Processes of other users. Each makes the sockets that it is told to, and hands them to the test."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support.daemon import PATIENCE_SECONDS, Response, Varlink

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root, to act as another user")

_PROGRAM = """
import os, socket, sys
uid, *groups = map(int, sys.argv[1:])
os.setgroups(groups), os.setgid(uid), os.setuid(uid)
test = socket.socket(fileno=0)
while order := test.recv(4096).decode().split():
    if order[0] == "exec":
        os.execv(order[1], order[1:])
    with socket.socket(socket.AF_UNIX if order[0] == "unix" else socket.AF_INET) as made:
        if order[0] == "unix":
            made.connect(order[1])
        socket.send_fds(test, [b"."], [made.fileno()])
"""


class Login(contextlib.ExitStack):
    def __init__(self, daemon, uid, *groups):
        super().__init__()
        self._daemon = daemon
        daemon.folder.chmod(0o755)
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, (uid, *groups))]
            self.process = self.enter_context(subprocess.Popen(command, stdin=theirs))
        self.callback(self._orders.close)
        self.callback(self.process.kill)

    def _made(self, order):
        self._orders.send(order.encode())
        descriptors = socket.recv_fds(self._orders, 1, 1)[1]
        assert descriptors, "the user could not make the socket"
        made = self.enter_context(socket.socket(fileno=descriptors[0]))
        made.settimeout(PATIENCE_SECONDS)
        return made

    def become(self, *command):
        self._orders.send(" ".join(["exec", *map(str, command)]).encode())

    def varlink(self):
        return self.enter_context(contextlib.closing(Varlink(self._made(f"unix {self._daemon.socket}"))))

    def tcp(self):
        (made := self._made("tcp")).connect(self._daemon.host_and_port)
        return made

    def get(self, path):
        return get_over(self.tcp(), path)


def from_elsewhere(daemon, address="127.0.0.1"):
    """The kernel does not find a socket that is bound to an interface, just as if it were on another host."""
    made = socket.socket()
    made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    made.bind((address, 0))
    made.connect(daemon.host_and_port)
    return made


def get_over(connected, path):
    with contextlib.closing(http.client.HTTPConnection("localhost")) as client:
        client.sock = connected
        client.request("GET", path)
        response = client.getresponse()
        data = response.read()
    is_json = "json" in response.headers.get("Content-Type", "")
    return Response(response.status, json.loads(data) if is_json else data.decode(), response.headers)
