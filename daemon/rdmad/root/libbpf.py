"""The few calls of libbpf that tracing needs. All but reading a loaded object can block."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_void_p
from pathlib import Path

from rdmad.host import linux

LIBRARY = "libbpf.so.1"
_KPROBE_PROGRAM, _TASK_PT_REGS = 2, 175

# The result's type, and then the arguments'.
_SIGNATURES = {
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_program_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__find_map_fd_by_name": (c_int, c_void_p, c_char_p),
    "bpf_program__attach_kprobe": (c_void_p, c_void_p, c_bool, c_char_p),
    "bpf_program__attach_raw_tracepoint": (c_void_p, c_void_p, c_char_p),
    "libbpf_probe_bpf_helper": (c_int, c_int, c_int, c_void_p),
    "bpf_link__destroy": (c_int, c_void_p),
    "bpf_map_get_next_key": (c_int, c_int, c_char_p, c_char_p),
    "bpf_map_lookup_elem": (c_int, c_int, c_char_p, c_char_p),
    "bpf_map_delete_elem": (c_int, c_int, c_char_p),
    "ring_buffer__new": (c_void_p, c_int, c_void_p, c_void_p, c_void_p),
    "ring_buffer__consume": (c_int, c_void_p),
    "ring_buffer__free": (None, c_void_p),
}


def _checked(result: int | None) -> int:
    if result is None or result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class BpfObject(contextlib.ExitStack):
    """One object file in the kernel. Closing it takes its probes away."""

    def __init__(self) -> None:
        """Raises OSError if libbpf is not installed."""
        super().__init__()
        self._libbpf = ctypes.CDLL(LIBRARY, use_errno=True)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._libbpf, name)
            function.restype, function.argtypes = result, arguments

    def load(self, path: Path) -> None:
        self._object = _checked(self._libbpf.bpf_object__open_file(bytes(path), None))
        self.callback(self._libbpf.bpf_object__close, self._object)
        _checked(self._libbpf.bpf_object__load(self._object))

    def can_see_system_calls(self) -> bool:
        return bool(self._libbpf.libbpf_probe_bpf_helper(_KPROBE_PROGRAM, _TASK_PT_REGS, None) == 1)

    def _program(self, name: str) -> int:
        return _checked(self._libbpf.bpf_object__find_program_by_name(self._object, name.encode()))

    def attach(self, program: str, function: str, *, at_return: bool = False) -> None:
        link = _checked(self._libbpf.bpf_program__attach_kprobe(self._program(program), at_return, function.encode()))
        self.callback(self._libbpf.bpf_link__destroy, link)

    def attach_to_tracepoint(self, program: str, tracepoint: str) -> None:
        link = _checked(self._libbpf.bpf_program__attach_raw_tracepoint(self._program(program), tracepoint.encode()))
        self.callback(self._libbpf.bpf_link__destroy, link)

    def map_descriptor(self, name: str) -> int:
        return _checked(self._libbpf.bpf_object__find_map_fd_by_name(self._object, name.encode()))

    def items(self, name: str, key_bytes: int, value_bytes: int) -> Iterator[tuple[bytes, bytes]]:
        """Nothing may be deleted meanwhile, or it would start over."""
        descriptor, before = self.map_descriptor(name), None
        key, value = ctypes.create_string_buffer(key_bytes), ctypes.create_string_buffer(value_bytes)
        while self._libbpf.bpf_map_get_next_key(descriptor, before, key) == 0:
            before = key.raw
            if self._libbpf.bpf_map_lookup_elem(descriptor, key, value) == 0:
                yield before, value.raw

    def delete(self, name: str, key: bytes) -> None:
        self._libbpf.bpf_map_delete_elem(self.map_descriptor(name), key)

    def open_ring(self, name: str) -> int:
        """Gives a descriptor that is readable while the ring has records."""
        self._spool = linux.memfd_create(b"rdmad-records", linux.MFD_CLOEXEC)
        self.callback(os.close, self._spool)
        # libbpf calls back with (context, data, size). A callback into Python would need writable code, which the unit
        # forbids, and write(2) takes just those arguments.
        write = ctypes.cast(ctypes.CDLL(None).write, c_void_p)
        descriptor = self.map_descriptor(name)
        self._ring = _checked(self._libbpf.ring_buffer__new(descriptor, write, self._spool, None))
        self.callback(self._libbpf.ring_buffer__free, self._ring)
        return descriptor

    def take_records(self) -> bytes:
        """All that the ring has, one after the other."""
        _checked(self._libbpf.ring_buffer__consume(self._ring))
        data = os.pread(self._spool, os.lseek(self._spool, 0, os.SEEK_CUR), 0)
        os.ftruncate(self._spool, os.lseek(self._spool, 0, os.SEEK_SET))
        return data
