"""libibumad. Every call here can block. `issm` is never opened: that would announce a subnet manager on the port."""

import errno
import functools
import os
import struct
from typing import Any, NamedTuple

import cffi

DECLARATIONS = """
struct umad_port {
    char ca_name[20]; int portnum; unsigned base_lid; unsigned _skip0[7]; uint64_t _skip1[2]; unsigned pkeys_size;
    uint16_t *pkeys; char link_layer[20];
};
int umad_get_port(const char *, int, struct umad_port *);
int umad_release_port(struct umad_port *);
int umad_open_port(const char *, int);
int umad_close_port(int);
size_t umad_size(void);
int umad_register(int, int, int, uint8_t, long *);
int umad_unregister(int, int);
int umad_send(int, int, void *, int, int, int);
int umad_recv(int, void *, int *, int);
"""

MAD_BYTES = 256
GSI_QKEY = 0x8001_0000
HOP_LIMIT = 64

# struct ib_user_mad: five words in the host's byte order, and then the address in the network's.
ADDRESS_AT = 20
ADDRESS = struct.Struct(">IIHBBBBBB16s")  # QP, Q_Key, LID, SL, path bits, has GRH, GID index, hops, traffic class, GID
_SENDER = struct.Struct(">4xI20xH2x?3x16s")  # status (only its truth is used), LID, has GRH, GID


class Address(NamedTuple):
    lid: int
    gid: bytes  # Empty: no routing header.
    gid_index: int
    service_level: int
    to_subnet_management: bool


Arrival = tuple[bool, tuple[int, bytes], bytes]  # timed out, (LID, GID), the MAD


@functools.cache
def bindings() -> tuple[Any, Any]:
    ffi = cffi.FFI()
    ffi.cdef(DECLARATIONS)
    return ffi, ffi.dlopen("libibumad.so.3")


def _failure(result: int) -> OSError:
    # libibumad returns EIO or EPERM for any failure of a system call, and leaves the real cause in errno.
    number = (bindings()[0].errno if -result in (errno.EIO, errno.EPERM) else 0) or -result
    return OSError(number, os.strerror(number))


def find_port(device: str | None, number: int) -> tuple[str, bool]:
    """The device's name, and whether the port is InfiniBand."""
    ffi, umad = bindings()
    port = ffi.new("struct umad_port *")
    if (result := umad.umad_get_port(device.encode() if device else ffi.NULL, number, port)) < 0:
        raise OSError(errno.ENODEV, os.strerror(-result))
    umad.umad_release_port(port)
    return ffi.string(port.ca_name).decode(), ffi.string(port.link_layer) != b"Ethernet"


class UmadFile:
    """One open umad device. The kernel has one receive queue for all of its agents."""

    def __init__(self, device: str, port: int) -> None:
        self._ffi, self._umad = bindings()
        self._ffi.errno = 0
        self._descriptor = self._umad.umad_open_port(device.encode(), port)
        if self._descriptor < 0:
            raise _failure(self._descriptor)
        self._header_bytes = self._umad.umad_size()
        self._length = self._ffi.new("int *")
        self._grow(MAD_BYTES)

    def _grow(self, mad_bytes: int) -> None:
        self._room = mad_bytes
        self._buffer = self._ffi.new("char[]", self._header_bytes + mad_bytes)

    def register(self, mgmt_class: int, class_version: int, method: int | None, *, rmpp: bool) -> int:
        """With no method, the agent gets only the answers to its own requests."""
        mask = self._ffi.NULL
        if method is not None:
            word_bits = 8 * self._ffi.sizeof("long")
            words = self._ffi.new("unsigned long[]", 128 // word_bits)
            words[method // word_bits] = 1 << method % word_bits
            mask = self._ffi.cast("long *", words)
        agent: int = self._umad.umad_register(self._descriptor, mgmt_class, class_version, rmpp, mask)
        if agent < 0:
            raise _failure(agent)
        return agent

    def unregister(self, agent: int) -> None:
        self._umad.umad_unregister(self._descriptor, agent)

    def send(self, agent: int, mad: bytes, to: Address, timeout_ms: int) -> None:
        packet = bytearray(self._header_bytes) + mad
        qp, qkey = (0, 0) if to.to_subnet_management else (1, GSI_QKEY)
        route = (bool(to.gid), to.gid_index, HOP_LIMIT, 0, to.gid)
        ADDRESS.pack_into(packet, ADDRESS_AT, qp, qkey, to.lid, to.service_level, 0, *route)
        result = self._umad.umad_send(self._descriptor, agent, self._ffi.from_buffer(packet), len(mad), timeout_ms, 0)
        if result < 0:
            raise _failure(result)

    def receive(self, most: int, wait_ms: int) -> list[Arrival]:
        """Waits for the first, and takes what else is there. Raises OSError once the device is gone."""
        arrivals: list[Arrival] = []
        receive, length, start = self._umad.umad_recv, self._length, self._header_bytes
        view = self._ffi.buffer(self._buffer)
        while len(arrivals) < most:
            length[0] = self._room  # It is overwritten on errors too.
            result = receive(self._descriptor, self._buffer, length, 0 if arrivals else wait_ms)
            if result >= 0:
                status, lid, has_gid, gid = _SENDER.unpack_from(view)
                arrivals.append((status != 0, (lid, gid if has_gid else b""), view[start : start + length[0]]))
            elif result == -errno.ENOSPC:
                # A long (RMPP) message stays at the head of the kernel's queue until it fits.
                self._grow(length[0])
                view = self._ffi.buffer(self._buffer)
            elif arrivals or -result in (errno.EAGAIN, errno.ETIMEDOUT) or self._ffi.errno == errno.EINTR:
                break
            else:
                raise _failure(result)
        if self._room > MAD_BYTES:
            self._grow(MAD_BYTES)
        return arrivals

    def close(self) -> None:
        self._umad.umad_close_port(self._descriptor)
