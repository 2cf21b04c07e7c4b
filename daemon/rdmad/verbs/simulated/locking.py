"""One lock for each open device, since its blocking calls and its data path run on different threads."""

import functools
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar


class Locked(Protocol):
    lock: "threading.RLock"


Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")
LockedT = TypeVar("LockedT", bound=Locked)


def locked(
    method: Callable[Concatenate[LockedT, Arguments], ResultT],
) -> Callable[Concatenate[LockedT, Arguments], ResultT]:
    @functools.wraps(method)
    def run(self: LockedT, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> ResultT:
        with self.lock:
            return method(self, *arguments, **options)

    return run
