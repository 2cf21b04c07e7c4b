"""A program's buffers, as flat bytes."""

import mmap
import pickle
import re
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import typing_extensions


class _Array(Protocol):
    """Before Python 3.12, NumPy's types do not tell a checker that an array is a buffer."""

    @property
    def __array_interface__(self) -> dict[str, Any]: ...


Buffer: TypeAlias = typing_extensions.Buffer | _Array
Message: TypeAlias = Buffer | Sequence[Buffer]

_NOT_IN_C_ORDER = (
    "the buffer is not contiguous in C order, as a transposed or strided array is not, and this call uses its memory "
    "in place. Use numpy.ascontiguousarray(array) instead, or array.T if the other end expects that order"
)


def _explain_tensor(buffer: object) -> str:
    if getattr(getattr(buffer, "device", None), "type", "cpu") != "cpu":
        return "GPU memory is not supported: copy the tensor to the CPU first"
    return (
        "a PyTorch tensor has no buffer protocol; pass tensor.detach().numpy(), which shares its memory "
        "(for bfloat16, fp8 and the like: tensor.detach().view(torch.uint8).numpy())"
    )


def _view_of(buffer: Any) -> memoryview:
    try:
        return memoryview(buffer)
    except TypeError:
        if any(kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(buffer).__mro__):
            raise TypeError(_explain_tensor(buffer)) from None
        raise TypeError(f"a bytes-like object is needed, not {type(buffer).__name__}") from None
    except ValueError:
        if not hasattr(buffer, "dtype"):
            raise
        # The buffer protocol has no name for a type such as bfloat16 or fp8, but plain bytes of that width will do.
        return memoryview(buffer.view(f"V{buffer.dtype.itemsize}"))


def _checked_view(buffer: Buffer, *, writable: bool) -> memoryview:
    view = _view_of(buffer)
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):  # Between colons are the names of fields.
        raise TypeError("the buffer holds Python objects, which mean nothing to another process")
    if writable and view.readonly:
        raise TypeError("the buffer is read-only")
    return view


def _flat(view: memoryview) -> memoryview:
    if not view.c_contiguous:
        raise ValueError(_NOT_IN_C_ORDER)
    return view if view.format == "B" and view.ndim == 1 else pickle.PickleBuffer(view).raw()


def is_read_only_mapping(view: memoryview) -> bool:
    """Or a part of one, through any number of views and arrays."""
    owner: object = view
    while (below := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = below
    return isinstance(owner, mmap.mmap) and memoryview(owner).readonly


def flat_bytes(buffer: Buffer, *, writable: bool = False) -> memoryview:
    """The buffer's own memory, whatever its shape and type."""
    return _flat(_checked_view(buffer, writable=writable))


def outgoing_bytes(buffer: Buffer) -> memoryview:
    """The buffer's bytes in C order, which are a copy unless its memory is in that order."""
    view = _checked_view(buffer, writable=False)
    return _flat(view) if view.c_contiguous else memoryview(view.tobytes())


def outgoing_parts(message: Any) -> list[memoryview]:
    """Of a message that is one buffer, or a list or tuple of them."""
    return [outgoing_bytes(part) for part in (message if isinstance(message, list | tuple) else [message])]


class Destination:
    """A buffer to fill in C order, through the bytes that `with` gives. An array in another order gets a copy."""

    def __init__(self, buffer: Any) -> None:
        view = _checked_view(buffer, writable=True)
        self.size_bytes = view.nbytes
        self._array = buffer if not view.c_contiguous and hasattr(buffer, "__array_interface__") else None
        self._bytes = _flat(view) if self._array is None else view

    def __enter__(self) -> memoryview:
        if self._array is None:
            return self._bytes
        self._in_c_order = self._array.copy(order="C")
        return flat_bytes(self._in_c_order)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._array is not None and not kind:
            self._array[...] = self._in_c_order
