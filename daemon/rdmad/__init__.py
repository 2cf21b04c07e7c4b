"""Connections that use RDMA when it is to be had, and TCP when it is not. See docs/library.md."""

from rdmad import testing
from rdmad.client.connection import Connection
from rdmad.client.endpoints import Listener, connect, listen
from rdmad.client.remote.registration import Registration, register
from rdmad.client.remote.windows import Window
from rdmad.protocol.connections import Attempt, Grant
from rdmad.protocol.errors import AccessError, ConnectionLost, Error, MessageTooLarge, Refused

__all__ = [
    "AccessError",
    "Attempt",
    "Connection",
    "ConnectionLost",
    "Error",
    "Grant",
    "Listener",
    "MessageTooLarge",
    "Refused",
    "Registration",
    "Window",
    "connect",
    "listen",
    "register",
    "testing",
]
