"""What the preload library of `rdmactl run` and the daemon tell each other. Its C writes and reads this by hand."""

from typing import Annotated, Literal

from pydantic import Field

from rdmad.protocol.base import Flag, Id, Input, Output
from rdmad.protocol.traces import OwnLimits, QpPath

VERSION = 2

Word = Annotated[int, Field(strict=True, ge=0, lt=1 << 32)]
Number = Annotated[int, Field(strict=True, ge=0, lt=1 << 64)]
ErrorNumber = Annotated[int, Field(strict=True, ge=-(1 << 31), lt=1 << 31, description="As in C. 0 is none.")]


class RunStart(Input):
    version: int = Field(strict=True, ge=VERSION, le=VERSION)
    run: Number = Field(description="It is in its grants' ids, and tells it from an earlier program with its pid.")


class AskedCaps(Input):
    send_wr: Word
    recv_wr: Word
    send_sge: Word
    recv_sge: Word
    inline: Word


class AskedQp(Input):
    device: Id
    asked: AskedCaps


class QpLimits(Output):
    """What the library chooses a QP's rungs by. It has defaults of its own for all of it."""

    may_cut: bool
    min_send_wr: int
    min_recv_wr: int
    lasting: bool = Field(description="It holds for every later QP of this size.")
    probed: bool = Field(False, description="The device's limits and traits, which follow, are known.")
    max_send_wr: int = 0
    max_recv_wr: int = 0
    max_sge: int = 0
    max_inline: int = 0
    ignores_inline: bool = False
    software: bool = Field(False, description="Its driver frees slots unpolled, and keeps a dead QP's completions.")
    can_resize_cq: bool = Field(False, description="Trying to is safe.")
    flush_gives_event: bool = Field(False, description="A send on a QP that has failed wakes whoever waits on its CQ.")


class RunRung(Input):
    send_wr: Word
    recv_wr: Word
    inline: Word


class PriceRequest(AskedQp):
    rungs: list[RunRung] = Field(max_length=64)


class Prices(Output):
    prices: list[int] = Field(description="The bytes that quotas count for each rung.")


class MadeQp(Input):
    """The depths and the inline size are those that the device has."""

    serial: Number
    device: Id
    asked: AskedCaps
    send_wr: Word
    recv_wr: Word
    inline: Word
    errno: ErrorNumber
    met_quota: Flag


class RegionSum(Input):
    device: Id
    count: Number
    size_bytes: Number


class Amount(Input):
    qps: Number = 0
    size_bytes: Number = 0


class RunChanges(Input):
    gone: list[Number] = Field([], max_length=1024)
    made: list[MadeQp] = Field([], max_length=128)
    regions: list[RegionSum] = Field([], max_length=256, description="All that it has now.")
    promised: Amount = Field(
        description="Leased, and either kept spare or in no report yet. The rest of its lease ends."
    )
    need: Amount | None = None
    optional: Flag = Field(False, description="A smaller rung would do.")


class RunLease(Output):
    limited: bool = Field(description="It is under a quota, and must lease what it makes.")
    refused: bool = False
    spare_qps: int = Field(0, description="Leased beyond the need. With no need: the most that it may keep unused.")
    spare_bytes: int = 0


class RunFailure(Input):
    call: Literal[
        "ibv_open_device",
        "ibv_alloc_pd",
        "ibv_create_comp_channel",
        "ibv_create_cq",
        "ibv_create_qp",
        "ibv_create_srq",
        "ibv_reg_mr",
        "ibv_modify_qp",
        "ibv_poll_cq",
    ]
    device: Id
    errno: ErrorNumber
    count: Word
    asked: AskedCaps = Field(description="A CQ's and an SRQ's entries are in recv_wr.")
    size_bytes: Number
    address: Number
    met_quota: Flag = Field(description="It failed because the last lease was refused.")
    elastic: Flag = Field(description="The QP could have been made elastic.")
    handled: Flag = Field(
        False, description="The program has been given something smaller, or has tried again with success."
    )
    mapping_bytes: Number = Field(0, description="If it was a mapping of the library's own that failed.")
    limits: OwnLimits | None = None
    status: Word = Field(0, description="Of a QP's first failed completion.")
    path: QpPath | None = None
    network_namespace: Number = 0


class RunLine(Output):
    line: str = Field(description="The cause and the fix. Empty if the failure is of no account.")
