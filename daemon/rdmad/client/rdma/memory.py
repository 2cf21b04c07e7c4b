"""Addresses, and the memory that rings lie in."""

import functools
import mmap
import os
from typing import Any

from rdmad.runtime import forks


@functools.cache
def _libc() -> tuple[Any, Any]:
    import cffi  # It brings a C parser with it, which a program on TCP need not load.

    ffi = cffi.FFI()
    ffi.cdef(
        "char *mmap(void *, size_t, int, int, int, long); int munmap(void *, size_t); int madvise(void *, size_t, int);"
    )
    return ffi, ffi.dlopen(None)


def address_of(view: memoryview) -> int:
    ffi, _ = _libc()
    with ffi.from_buffer(view) as pointer:
        return int(ffi.cast("uintptr_t", pointer))


def map_for_rings(size_bytes: int, descriptor: int = -1) -> memoryview:
    """Unmapped once the last view of it is gone, and absent from a child.

    The mmap module would keep a descriptor open for every slab, and in a child would unmap what had taken its place.
    """
    ffi, libc = _libc()
    flags = mmap.MAP_SHARED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    with forks.postponed():
        pointer = libc.mmap(ffi.NULL, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if int(ffi.cast("intptr_t", pointer)) == -1:
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        libc.madvise(pointer, size_bytes, mmap.MADV_DONTFORK)
    owner = forks.OfOneProcess()

    def unmap(mapped: Any) -> None:
        if not owner.is_inherited:
            libc.munmap(mapped, size_bytes)

    return memoryview(ffi.buffer(ffi.gc(pointer, unmap), size_bytes))
