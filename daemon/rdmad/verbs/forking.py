"""What a fork means for an open device."""

import contextlib
import ctypes
import functools
import logging
import os
from pathlib import Path

from rdmad.runtime import forks
from rdmad.verbs.abi import library

log = logging.getLogger("rdmad")

_libc = ctypes.CDLL(None)
_device_files: dict[int, os.stat_result] = {}  # By the descriptor of each open device.


@functools.cache
def protect_registered_memory() -> None:
    """Before Linux 5.12, a write after a fork moves a page away from under its registration.

    There, libibverbs must keep registered pages out of children. That takes their neighbours on those pages too, and
    before rdma-core 51 it would do so on any kernel, so it is asked only where it is needed.
    """
    verbs = library()
    if hasattr(verbs, "ibv_is_fork_initialized") and verbs.ibv_is_fork_initialized() == verbs.IBV_FORK_UNNEEDED:
        return
    if error_number := verbs.ibv_fork_init():
        log.warning(
            "ibv_fork_init failed (%s), so on this kernel a fork may corrupt registered memory. Set RDMAV_FORK_SAFE=1",
            os.strerror(error_number),
        )


def guard_device(command_descriptor: int, event_descriptor: int) -> None:
    _device_files[command_descriptor] = os.fstat(command_descriptor)
    forks.guard(command_descriptor, event_descriptor)


def unguard_device(command_descriptor: int, event_descriptor: int) -> None:
    _device_files.pop(command_descriptor, None)
    forks.unguard(command_descriptor, event_descriptor)


def _unmap_in_child() -> None:
    """A mapped queue or doorbell keeps the device open as a descriptor does, and so holds up its removal."""
    files = {(each.st_dev, each.st_ino) for each in _device_files.values()}
    _device_files.clear()
    if not files:
        return
    # Ours are replaced by now. Where other code has the device open too, its mappings cannot be told from ours.
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found = os.fstat(int(descriptor.name))
            files.discard((found.st_dev, found.st_ino))
    wanted = {b"%02x:%02x %d" % (os.major(device), os.minor(device), inode) for device, inode in files}
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, *file = line.split()[:5]
        if b" ".join(file) in wanted:
            start, end = (int(each, 16) for each in addresses.split(b"-"))
            _libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(end - start))


os.register_at_fork(after_in_child=_unmap_in_child)
