"""System calls that Python lacks, or leaves out when it is built against an old glibc, as conda's builds are."""

import ctypes
import os
import socket

MFD_CLOEXEC, MFD_ALLOW_SEALING, MFD_HUGETLB, MFD_HUGE_2MB = 1, 2, 4, 21 << 26
F_ADD_SEALS = 1033
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4
IN_MOVED_FROM, IN_MOVED_TO, IN_DELETE, IN_DELETE_SELF, IN_MOVE_SELF = 0x40, 0x80, 0x200, 0x400, 0x800
SO_PEERGROUPS = 59
SYS_PIDFD_OPEN = 434  # glibc has had a function for it only since 2.36.

_libc = ctypes.CDLL(None, use_errno=True)


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: bytes, flags: int) -> int:
    return _descriptor(_libc.memfd_create(name, flags))


def inotify_init() -> int:
    return _descriptor(_libc.inotify_init1(os.O_CLOEXEC))


def inotify_add_watch(descriptor: int, path: bytes, events: int) -> None:
    _descriptor(_libc.inotify_add_watch(descriptor, path, events))


def pidfd_open(pid: int) -> int:
    return _descriptor(_libc.syscall(*map(ctypes.c_long, (SYS_PIDFD_OPEN, pid, 0))))


def peer_groups(descriptor: int) -> list[int]:
    """The socket module reads at most 256 of them, and a directory's users may be in more."""
    size_bytes = ctypes.c_uint(0)
    _libc.getsockopt(descriptor, socket.SOL_SOCKET, SO_PEERGROUPS, None, ctypes.byref(size_bytes))  # It gives the size.
    gids = (ctypes.c_uint * (size_bytes.value // 4))()
    _descriptor(_libc.getsockopt(descriptor, socket.SOL_SOCKET, SO_PEERGROUPS, gids, ctypes.byref(size_bytes)))
    return list(gids)
