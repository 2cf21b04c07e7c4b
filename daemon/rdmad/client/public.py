"""The names that `rdmad` exports."""

from rdmad.client.aio.connect import connect
from rdmad.client.aio.connection import Connection, Stats
from rdmad.client.aio.listener import Listener, listen
from rdmad.client.aio.mads import MadSubscription, subscribe_mads
from rdmad.client.aio.registration import Registration, register
from rdmad.client.aio.windows import Window
from rdmad.client.core.pieces import Pieces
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
    "Pieces",
    "Refused",
    "Registration",
    "Stats",
    "Window",
    "connect",
    "listen",
    "register",
    "subscribe_mads",
]
