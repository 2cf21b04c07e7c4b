"""Connections that use RDMA when it is to be had, and TCP when it is not. See docs/library.md."""

TYPE_CHECKING = False  # Every `rdmactl run` passes here, and typing is slow to load.

if TYPE_CHECKING:
    from rdmad import testing
    from rdmad.client.public import (
        AccessError,
        Attempt,
        Connection,
        ConnectionLost,
        Error,
        Grant,
        Listener,
        Mad,
        MadSubscription,
        MessageTooLarge,
        Pieces,
        Refused,
        Registration,
        Stats,
        Window,
        connect,
        listen,
        register,
        subscribe_mads,
    )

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
    "testing",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The library is loaded at its first use, since rdmad-root and the commands are in this package too."""
        import importlib

        if name not in __all__:
            raise AttributeError(f"module 'rdmad' has no attribute {name!r}")
        if name == "testing":
            return importlib.import_module("rdmad.testing")
        return globals().setdefault(name, getattr(importlib.import_module("rdmad.client.public"), name))
