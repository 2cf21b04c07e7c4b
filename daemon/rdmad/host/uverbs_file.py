"""One command on a uverbs device file, with no library between. It blocks."""

import contextlib
import ctypes
import fcntl
import os
import struct
from collections.abc import Collection
from pathlib import Path

from rdmad.host import sysfs

RDMA_VERBS_IOCTL = 0xC0181B01

_CLASS = sysfs.LIVE_ROOT / "class/infiniband_verbs"
_HEADER, _ATTRIBUTE = struct.Struct("=HHHH8xI4x"), struct.Struct("=HHH2xQ")
_CORE_IN, _WRITE_COMMAND, _REG_MR = 0, 2, 9


def fail_to_register(devices: Collection[str], size_bytes: int) -> str | None:
    """On the first of these that opens, whose name it gives.

    The file has no context and the command names no driver, so the kernel answers EINVAL before any driver is asked.
    """
    body = ctypes.create_string_buffer(struct.pack("=8xQQ16x", 0, size_bytes), 40)
    attributes = _ATTRIBUTE.pack(_WRITE_COMMAND, 8, 0, _REG_MR) + _ATTRIBUTE.pack(
        _CORE_IN, len(body), 0, ctypes.addressof(body)
    )
    command = _HEADER.pack(_HEADER.size + len(attributes), 0, 0, 2, 0) + attributes
    for name in sysfs.names_in(_CLASS):
        if (device := sysfs.read(_CLASS / name / "ibdev")) in devices:
            try:
                descriptor = os.open(Path("/dev/infiniband", name), os.O_RDWR)
            except OSError:
                continue
            with contextlib.suppress(OSError):
                fcntl.ioctl(descriptor, RDMA_VERBS_IOCTL, command)
            os.close(descriptor)
            return device
    return None
