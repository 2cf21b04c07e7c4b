"""System calls that Python leaves out when it is built against an old glibc, as conda's builds are."""

import ctypes
import os

MFD_CLOEXEC, MFD_ALLOW_SEALING, MFD_HUGETLB, MFD_HUGE_2MB = 1, 2, 4, 21 << 26
F_ADD_SEALS = 1033
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4
SYS_PIDFD_OPEN = 434  # glibc has had a function for it only since 2.36.

_libc = ctypes.CDLL(None, use_errno=True)


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: bytes, flags: int) -> int:
    return _descriptor(_libc.memfd_create(name, flags))


def pidfd_open(pid: int) -> int:
    return _descriptor(_libc.syscall(*map(ctypes.c_long, (SYS_PIDFD_OPEN, pid, 0))))
