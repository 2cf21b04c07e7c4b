"""Connections that use RDMA when it is to be had, and TCP when it is not. See docs/library.md."""

from rdmad import testing
from rdmad.client.connection import Connection
from rdmad.client.endpoints import Listener, connect, listen
from rdmad.client.mads import MadSubscription, subscribe_mads
from rdmad.client.remote.registration import Registration, register
from rdmad.client.remote.windows import Window
from rdmad.protocol.connections import Attempt, Grant
from rdmad.protocol.errors import AccessError, ConnectionLost, Error, MessageTooLarge, Refused
from rdmad.protocol.mads import Mad

__all__ = [
    "AccessError",
    "Attempt",
    "Connection",
    "ConnectionLost",
    "Error",
    "Grant",
    "Listener",
    "Mad",
    "MadSubscription",
    "MessageTooLarge",
    "Refused",
    "Registration",
    "Window",
    "connect",
    "listen",
    "register",
    "subscribe_mads",
    "testing",
]
