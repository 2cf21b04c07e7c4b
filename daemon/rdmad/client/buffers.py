"""A program's buffers, as flat bytes."""

import inspect
import pickle
import re
import warnings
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
    "the buffer is not in C order, as a transposed array is not, and its bytes move in the order that they have in "
    "memory. Pass numpy.ascontiguousarray(array), or array.T if the other end expects that order"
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


def _warn_the_caller(text: str) -> None:
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("rdmad."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, RuntimeWarning, stacklevel=level)


def flat_bytes(buffer: Buffer, *, writable: bool = False) -> memoryview:
    """The buffer's memory in its own order, whatever its shape and type. Nothing is copied."""
    view = _view_of(buffer)
    if not view.contiguous:
        raise ValueError("the buffer is not contiguous; copy it first, as numpy.ascontiguousarray does")
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):  # Between colons are the names of fields.
        raise TypeError("the buffer holds Python objects, which mean nothing to another process")
    if writable and view.readonly:
        raise TypeError("the buffer is read-only")
    if not view.c_contiguous:
        _warn_the_caller(_NOT_IN_C_ORDER)
    return view if view.format == "B" and view.ndim == 1 else pickle.PickleBuffer(view).raw()


def flat_parts(message: Any) -> list[memoryview]:
    """Of a message that is one buffer, or a list or tuple of them."""
    return [flat_bytes(part) for part in (message if isinstance(message, list | tuple) else [message])]
