"""Memory as flat bytes: the caller's buffers, and slabs."""

import functools
import mmap
import os
import pickle
import re
from typing import Any

from rdmad.protocol.connections import SLAB_BYTES

# Anything with the buffer protocol. Python 3.11 has no name for that.
Buffer = Any


def _explain_tensor(buffer: object) -> str:
    if getattr(getattr(buffer, "device", None), "type", "cpu") != "cpu":
        return "GPU memory is not supported: copy the tensor to the CPU first"
    return (
        "a PyTorch tensor has no buffer protocol; pass tensor.detach().numpy(), which shares its memory "
        "(for bfloat16 and the like: tensor.detach().view(torch.uint8).numpy())"
    )


def flat_bytes(buffer: Buffer, *, writable: bool = False) -> memoryview:
    """The buffer's memory in its own order, whatever its shape and type. Nothing is copied."""
    try:
        view = memoryview(buffer)
    except TypeError:
        if any(kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(buffer).__mro__):
            raise TypeError(_explain_tensor(buffer)) from None
        raise TypeError(f"a bytes-like object is needed, not {type(buffer).__name__}") from None
    if not view.contiguous:
        raise ValueError("the buffer is not contiguous; copy it first, as numpy.ascontiguousarray does")
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):  # Between colons are the names of fields.
        raise TypeError("the buffer holds Python objects, which mean nothing to another process")
    if writable and view.readonly:
        raise TypeError("the buffer is read-only")
    return view if view.format == "B" and view.ndim == 1 else pickle.PickleBuffer(view).raw()


@functools.cache
def _libc() -> tuple[Any, Any]:
    import cffi  # It brings a C parser with it, which a program on TCP need not load.

    ffi = cffi.FFI()
    ffi.cdef("char *mmap(void *, size_t, int, int, int, long); int munmap(void *, size_t);")
    return ffi, ffi.dlopen(None)


def address_of(view: memoryview) -> int:
    ffi, _ = _libc()
    with ffi.from_buffer(view) as pointer:
        return int(ffi.cast("uintptr_t", pointer))


def map_slab(descriptor: int) -> memoryview:
    """Unmapped once the last view of it is gone. The mmap module would keep a descriptor open for every slab."""
    ffi, libc = _libc()
    pointer = libc.mmap(ffi.NULL, SLAB_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if int(ffi.cast("intptr_t", pointer)) == -1:
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    return memoryview(ffi.buffer(ffi.gc(pointer, lambda mapped: libc.munmap(mapped, SLAB_BYTES)), SLAB_BYTES))
