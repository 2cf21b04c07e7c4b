"""Decodes a uverbs command from plain bytes, by the kernel's user ABI. Any process can have written them.

The numbers and layouts are those of rdma/ib_user_verbs.h, ib_user_ioctl_cmds.h and mlx5_user_ioctl_cmds.h.
"""

import struct
from typing import NamedTuple

from rdmad.protocol.traces import OTHER_CALL, FirmwareError, Queues

HEADER = struct.Struct("=2xHHH8xI4x")  # object, method, number of attributes, driver
ATTRIBUTE = struct.Struct("=HHH2x8s")  # id, length, flags, and the data or a pointer to it
OLD_COMMAND = 0x8000  # In a command's number: it came as INVOKE_WRITE.

_DEVICE, _PD, _CHANNEL, _CQ, _QP, _SRQ, _AH, _MR, _MW = range(9)
_WQ, _DM = 12, 14
_DRIVERS_OWN = _DEVX = 0x1000
_DEVX_OBJECT, _DEVX_UMEM = _DEVX + 1, _DEVX + 2
_MLX5 = 1
_CORE_IN, _WRITE_COMMAND = 0, 2
_EXTENDED = 1 << 31
_VALID_OUTPUT = 2
_ON_DEMAND = 1 << 6

_OLD_CALLS = {
    0: "open_device",
    1: "query_device",
    2: "query_port",
    3: "alloc_pd",
    4: "dealloc_pd",
    5: "create_ah",
    8: "destroy_ah",
    9: "reg_mr",
    11: "rereg_mr",
    13: "dereg_mr",
    14: "alloc_mw",
    16: "dealloc_mw",
    17: "create_comp_channel",
    18: "create_cq",
    19: "resize_cq",
    20: "destroy_cq",
    23: "req_notify_cq",
    24: "create_qp",
    25: "query_qp",
    26: "modify_qp",
    27: "destroy_qp",
    28: "post_send",
    29: "post_recv",
    30: "attach_mcast",
    32: "create_srq",
    33: "modify_srq",
    35: "destroy_srq",
    37: "open_xrcd",
    39: "create_srq",
    40: "open_qp",
    50: "create_flow",
    52: "create_wq",
    55: "create_rwq_ind_table",
}
_METHODS = {
    _DEVICE: {2: "query_port", 3: "open_device", 5: "query_gid_table", 6: "query_gid"},
    _PD: {0: "dealloc_pd"},
    _CQ: {0: "create_cq", 1: "destroy_cq"},
    _QP: {0: "create_qp", 1: "destroy_qp"},
    _SRQ: {0: "create_srq", 1: "destroy_srq"},
    _AH: {0: "destroy_ah"},
    _MR: {0: "reg_dm_mr", 1: "dereg_mr", 2: "advise_mr", 4: "reg_dmabuf_mr", 5: "reg_mr"},
    _MW: {0: "dealloc_mw"},
    _WQ: {0: "create_wq"},
    _DM: {0: "alloc_dm"},
}
# With the attribute that holds the firmware's command, if it has one. The next holds the answer.
_DEVX_METHODS = {
    (_DEVX, _DRIVERS_OWN): ("general_cmd", _DRIVERS_OWN),
    (_DEVX_OBJECT, _DRIVERS_OWN): ("obj_create", _DRIVERS_OWN + 1),
    (_DEVX_OBJECT, _DRIVERS_OWN + 2): ("obj_modify", _DRIVERS_OWN + 1),
    (_DEVX_OBJECT, _DRIVERS_OWN + 3): ("obj_query", _DRIVERS_OWN + 1),
    (_DEVX_UMEM, _DRIVERS_OWN): ("umem_reg", None),
}


class Range(NamedTuple):
    address: int
    size_bytes: int


class Command(NamedTuple):
    call: str
    queues: Queues | None = None
    region: Range | None = None  # What it asked to have pinned.
    firmware: FirmwareError | None = None


class _Attributes:
    """What is absent or too short reads as zeros, as it does for the kernel."""

    def __init__(self, table: bytes, payloads: list[bytes]) -> None:
        self._data: dict[int, bytes] = {}
        self.written: set[int] = set()
        for (number, length, flags, inline), payload in zip(ATTRIBUTE.iter_unpack(table), payloads, strict=False):
            self._data[number] = (inline if length <= len(inline) else payload)[: length or len(inline)]
            if flags & _VALID_OUTPUT:
                self.written.add(number)

    def __contains__(self, number: int) -> bool:
        return number in self._data

    def unpack(self, number: int, layout: str, offset: int = 0) -> tuple[int, ...]:
        size_bytes = struct.calcsize(layout)
        return struct.unpack(layout, self._data.get(number, b"")[offset : offset + size_bytes].ljust(size_bytes, b"\0"))

    def number(self, number: int) -> int:
        return self.unpack(number, "=Q")[0]


def name_of(command: int) -> str:
    """From the number that the BPF program gives a command."""
    kind, method = divmod(command, 1 << 16)
    is_old = kind == _DEVICE and method & OLD_COMMAND
    name = _OLD_CALLS.get(method - OLD_COMMAND) if is_old else _METHODS.get(kind, {}).get(method)
    return f"ibv_{name}" if name else OTHER_CALL


def _qp(send_wr: int, recv_wr: int, send_sge: int, recv_sge: int, inline: int) -> Queues:
    return Queues(send_wr=send_wr, recv_wr=recv_wr, sge=max(send_sge, recv_sge), inline=inline)


def _region(address: int, size_bytes: int, access: int) -> Range | None:
    return Range(address, size_bytes) if size_bytes and not access & _ON_DEMAND else None


def _old(attributes: _Attributes) -> Command:
    written = attributes.number(_WRITE_COMMAND)
    number, start = written & 0xFF, 0 if written & _EXTENDED else 8  # Past the address for the response.
    command = Command(name_of(OLD_COMMAND | number))

    def fields(layout: str) -> tuple[int, ...]:
        return attributes.unpack(_CORE_IN, f"={layout}", start)

    match number:
        case 9:
            return command._replace(region=_region(*fields("QQ12xI")))
        case 11:
            return command._replace(region=_region(*fields("8xQQ12xI")))
        case 18:
            return command._replace(queues=Queues(recv_wr=fields("8xI")[0]))
        case 19:
            return command._replace(queues=Queues(recv_wr=fields("4xI")[0]))
        case 24:
            return command._replace(queues=_qp(*fields("24x5I")))
        case 32 | 39:
            depth, sge = fields("12xII" if number == 32 else "16xII")
            return command._replace(queues=Queues(recv_wr=depth, sge=sge))
    return command


def _devx(name: str, command_id: int | None, attributes: _Attributes) -> Command:
    command = Command(f"mlx5dv_devx_{name}")
    if command_id is None:
        address, size_bytes, is_dmabuf = *map(attributes.number, (_DEVX + 1, _DEVX + 2)), _DEVX + 6 in attributes
        return command._replace(region=None if is_dmabuf else _region(address, size_bytes, 0))
    (opcode,), has_answer = attributes.unpack(command_id, ">H"), command_id + 1 in attributes.written
    status, syndrome = attributes.unpack(command_id + 1, ">B3xI") if has_answer else (None, None)
    return command._replace(firmware=FirmwareError(opcode=opcode, status=status, syndrome=syndrome))


def decode(header: bytes, table: bytes, payloads: list[bytes]) -> Command:
    """`table` has the first attributes, and `payloads` the start of what each points to."""
    kind, method, count, driver = HEADER.unpack(header)
    attributes = _Attributes(table[: count * ATTRIBUTE.size], payloads)
    if (kind, method) == (_DEVICE, 0):
        return _old(attributes)
    if driver == _MLX5 and (kind, method) in _DEVX_METHODS:
        return _devx(*_DEVX_METHODS[kind, method], attributes)
    command = Command(name_of(kind << 16 | method) if method < _DRIVERS_OWN else OTHER_CALL)
    match command.call:
        case "ibv_create_cq":
            return command._replace(queues=Queues(recv_wr=attributes.number(1)))
        case "ibv_create_qp":
            return command._replace(queues=_qp(*attributes.unpack(8, "=5I")))
        case "ibv_create_srq":
            return command._replace(queues=Queues(recv_wr=attributes.number(5), sge=attributes.number(6)))
        case "ibv_reg_mr" if 4 in attributes:  # Else it is of a dma-buf, which is not pinned.
            return command._replace(region=_region(*map(attributes.number, (4, 5, 6))))
    return command
