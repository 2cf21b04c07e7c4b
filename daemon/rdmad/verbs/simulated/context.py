"""An open simulated device."""

import errno
import itertools
import threading
from typing import cast

from rdmad.verbs import interface
from rdmad.verbs.interface import Access, Caps
from rdmad.verbs.profiles import Profile
from rdmad.verbs.simulated.completions import CompletionChannel, CompletionQueue
from rdmad.verbs.simulated.fabric import Fabric
from rdmad.verbs.simulated.memory import KeyTable, MemoryWindow, Region
from rdmad.verbs.simulated.queue_pair import QueuePair
from rdmad.verbs.simulated.stalls import Stalls


class Context(interface.Context):
    def __init__(self, profile: Profile, stalls: Stalls | None = None, fabric: Fabric | None = None) -> None:
        self._stalls = stalls or Stalls()
        self._stalls.hold_up("open")
        self.limits = profile.limits
        self._profile = profile
        self._fabric = fabric or Fabric()
        self._lock, self._key_indexes = threading.RLock(), itertools.count(1)
        self._keys = self.create_domain()

    def active_mtu(self, port: int) -> int:
        return 4096 if self._profile.link_layer == "infiniband" else 1024

    def needs_grh(self, port: int) -> bool:
        return self._fabric.plug(port).needs_grh

    def create_domain(self) -> KeyTable:
        return KeyTable(self._lock, self._key_indexes, enforces_window_bounds=self._profile.enforces_window_bounds)

    def register(self, memory: memoryview, access: Access, domain: interface.ProtectionDomain | None = None) -> Region:
        self._stalls.hold_up("register")
        if len(memory) > self.limits.max_mr_bytes:
            raise OSError(errno.EINVAL, "the device has no region of this size")
        with self._lock:
            return Region(cast(KeyTable, domain or self._keys), memory, access)

    def create_window(self) -> MemoryWindow:
        if not (self.limits.windows and self._profile.provides_windows):
            raise OSError(errno.EOPNOTSUPP, "the device has no memory windows")
        with self._lock:
            return MemoryWindow(self._keys)

    def create_channel(self) -> CompletionChannel:
        return CompletionChannel(self._lock)

    def create_cq(self, entries: int, channel: interface.CompletionChannel | None) -> CompletionQueue:
        self._stalls.hold_up("create_cq")
        if entries > self.limits.max_cqe:
            raise OSError(errno.EINVAL, "the device has no completion queue of this size")
        return CompletionQueue(self._lock, entries, cast(CompletionChannel | None, channel))

    def create_qp(
        self, cq: interface.CompletionQueue, caps: Caps, domain: interface.ProtectionDomain | None = None
    ) -> QueuePair:
        self._stalls.hold_up("create_qp")
        granted = self._profile.granted(caps)
        keys = cast(KeyTable, domain or self._keys)
        return QueuePair(keys, cast(CompletionQueue, cq), granted, self._profile, self._stalls, self._fabric)

    def close(self) -> None:
        self._keys.close()
