"""Decodes a uverbs command from plain bytes, by the kernel's user ABI. Any process can have written them.

The numbers and layouts are those of rdma/ib_user_verbs.h, ib_user_ioctl_cmds.h, mlx5_user_ioctl_cmds.h and
rdma_user_cm.h; and for the firmware's commands, of mlx5_ifc.h.
"""

import struct
from ipaddress import IPv6Address
from typing import Any, NamedTuple

from rdmad.protocol.traces import OTHER_CALL, FirmwareError, QpPath, Queues, Retries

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
_RC = 2
MODIFY_QP = OLD_COMMAND | 26
_MODIFY_QP = struct.Struct("=16s4xH2xB5xBB36xI24xBxB6xBB")
_STATE, _ADDRESS, _PATH_MTU, _TIMEOUT, _RETRY_COUNT = (1 << bit for bit in (0, 7, 8, 9, 10))
_STATES_OF_SETUP, _ERROR_STATE = (1, 2, 3), 6
_DEVX_MODIFY_QP = struct.Struct(">H30xB20xBHBB6x16s5xB")
_TO_INIT, _TO_RTR, _TO_RTS, _TO_ERROR = 0x502, 0x503, 0x504, 0x507
_CM_CALLS = {0: "rdma_resolve_addr", 1: "rdma_resolve_addr", 3: "rdma_resolve_route"}  # By the event.
_AF_INET, _AF_INET6 = 2, 10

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
    path: QpPath | None = None
    retries: Retries | None = None
    stops_qp: bool = False
    sets_up_qp: bool = False
    status: int | None = None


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

    def unpack(self, number: int, layout: str, offset: int = 0) -> tuple[Any, ...]:
        size_bytes = struct.calcsize(layout)
        return struct.unpack(layout, self._data.get(number, b"")[offset : offset + size_bytes].ljust(size_bytes, b"\0"))

    def data(self, number: int) -> bytes:
        return self._data.get(number, b"")

    def number(self, number: int) -> int:
        return int(self.unpack(number, "=Q")[0])


def name_of(command: int) -> str:
    """From the number that the BPF program gives a command."""
    kind, method = divmod(command, 1 << 16)
    is_old = kind == _DEVICE and method & OLD_COMMAND
    name = _OLD_CALLS.get(method - OLD_COMMAND) if is_old else _METHODS.get(kind, {}).get(method)
    return f"ibv_{name}" if name else OTHER_CALL


def _qp(send_wr: int, recv_wr: int, send_sge: int, recv_sge: int, inline: int, kind: int) -> Queues:
    return Queues(send_wr=send_wr, recv_wr=recv_wr, sge=max(send_sge, recv_sge), inline=inline, is_rc=kind == _RC)


def _path(port: int, has_grh: int, gid_index: int, gid: bytes, lid: int, mtu_code: int = 0) -> QpPath:
    return QpPath(
        port=port,
        gid_index=gid_index if has_grh else None,
        peer_gid=IPv6Address(gid) if has_grh else None,
        peer_lid=lid,
        mtu=128 << mtu_code if 1 <= mtu_code <= 5 else None,
    )


def modify_qp(data: bytes) -> Command:
    gid, lid, gid_index, has_grh, port, mask, state, mtu_code, timeout, retry_cnt = _MODIFY_QP.unpack_from(
        data.ljust(_MODIFY_QP.size, b"\0")
    )
    retries = Retries(timeout=timeout % 32, retry_cnt=retry_cnt % 8 if mask & _RETRY_COUNT else None)
    return Command(
        "ibv_modify_qp",
        path=_path(port, has_grh, gid_index, gid, lid, mtu_code * bool(mask & _PATH_MTU)) if mask & _ADDRESS else None,
        retries=retries if mask & _TIMEOUT else None,
        stops_qp=bool(mask & _STATE) and state == _ERROR_STATE,
        sets_up_qp=bool(mask & _STATE) and state in _STATES_OF_SETUP,
    )


def devx_modify(data: bytes) -> Command:
    opcode, mtu, flags, lid, timeout, gid_index, gid, port = _DEVX_MODIFY_QP.unpack_from(
        data.ljust(_DEVX_MODIFY_QP.size, b"\0")
    )
    has_grh = flags >> 7 or any(gid)  # On RoCE the flag is not used.
    is_connected = opcode == _TO_RTR and (has_grh or lid)  # A DC QP has no peer of its own.
    return Command(
        "mlx5dv_devx_obj_modify",
        path=_path(port or 1, has_grh, gid_index, gid, lid, mtu >> 5) if is_connected else None,
        retries=Retries(timeout=timeout >> 3) if opcode == _TO_RTS else None,
        stops_qp=opcode == _TO_ERROR,
        sets_up_qp=opcode in (_TO_INIT, _TO_RTR, _TO_RTS),
    )


def cm_failure(address: bytes, outcome: bytes) -> Command:
    (family,), (event, status) = struct.unpack_from("=H", address), struct.unpack_from("=Ii", outcome)
    gid = {_AF_INET: bytes(10) + b"\xff\xff" + address[4:8], _AF_INET6: address[8:24]}.get(family)
    path = QpPath(peer_gid=IPv6Address(gid) if gid else None)
    return Command(_CM_CALLS.get(event, "rdma_connect"), path=path, status=status if status > 0 else None)


def _region(address: int, size_bytes: int, access: int) -> Range | None:
    return Range(address, size_bytes) if size_bytes and not access & _ON_DEMAND else None


def _old(attributes: _Attributes) -> Command:
    written = attributes.number(_WRITE_COMMAND)
    number, start = written & 0xFF, 0 if written & _EXTENDED else 8  # Past the address for the response.
    command = Command(name_of(OLD_COMMAND | number))

    def fields(layout: str) -> tuple[int, ...]:
        return attributes.unpack(_CORE_IN, f"={layout}", start)

    match number:
        case 5:
            gid, gid_index, lid, has_grh, port = attributes.unpack(_CORE_IN, "=16s4xB3xH3xBB", 24)
            return command._replace(path=_path(port, has_grh, gid_index, gid, lid))
        case 9:
            return command._replace(region=_region(*fields("QQ12xI")))
        case 11:
            return command._replace(region=_region(*fields("8xQQ12xI")))
        case 18:
            return command._replace(queues=Queues(recv_wr=fields("8xI")[0]))
        case 19:
            return command._replace(queues=Queues(recv_wr=fields("4xI")[0]))
        case 24:
            return command._replace(queues=_qp(*fields("24x5IxB")))
        case 26:
            return modify_qp(attributes.data(_CORE_IN))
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
    command = devx_modify(attributes.data(command_id)) if name == "obj_modify" else command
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
            return command._replace(queues=_qp(*(*attributes.unpack(8, "=5I"), attributes.number(9))))
        case "ibv_create_srq":
            return command._replace(queues=Queues(recv_wr=attributes.number(5), sge=attributes.number(6)))
        case "ibv_reg_mr" if 4 in attributes:  # Else it is of a dma-buf, which is not pinned.
            return command._replace(region=_region(*map(attributes.number, (4, 5, 6))))
    return command
