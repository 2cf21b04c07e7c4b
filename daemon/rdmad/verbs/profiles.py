"""How each driver sizes a QP. The simulator obeys these rules, and the books price real devices by them."""

import errno
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rdmad.verbs.interface import NO_SIZE_LIMIT, Caps, Limits

PAGE_BYTES = mmap.PAGESIZE
CQE_BYTES = 64


class Ring(NamedTuple):
    depth: int
    entry_bytes: int
    size_bytes: int
    inline: int = 0


def _pow2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _pow2_ring(depth: int, entry_bytes: int, inline: int = 0, *, spare: int = 0) -> Ring:
    slots = _pow2(depth + spare)
    return Ring(slots - spare, entry_bytes, slots * entry_bytes, inline)


def _plain_receive(caps: Caps) -> Ring:
    return _pow2_ring(caps.recv_wr, _pow2(16 * caps.recv_sge))


def _mlx5(caps: Caps) -> tuple[Ring, Ring]:
    entry_bytes = _round_up(192 + max(16 * caps.send_sge, caps.inline + 4), 64)
    size_bytes = _pow2(caps.send_wr * entry_bytes)
    return Ring(size_bytes // entry_bytes, entry_bytes, size_bytes, entry_bytes - 196), _plain_receive(caps)


def _mlx4(caps: Caps) -> tuple[Ring, Ring]:
    entry_bytes = max(64, _pow2(32 + max(16 * caps.send_sge, caps.inline + 4)))
    return _pow2_ring(caps.send_wr, entry_bytes, caps.inline, spare=2048 // entry_bytes + 1), _plain_receive(caps)


def _irdma(caps: Caps) -> tuple[Ring, Ring]:
    def ring(depth: int, sge: int, inline: int, reserved: int) -> Ring:
        quanta = 1 if sge <= 1 and inline <= 8 else 2 if sge < 4 and inline <= 39 else 4 if sge < 8 else 8
        slots = _pow2(depth * quanta + reserved)
        return Ring((slots - reserved) // quanta, 32 * quanta, 32 * slots, inline)

    return ring(caps.send_wr, caps.send_sge, caps.inline, 258), ring(caps.recv_wr, caps.recv_sge, 0, 1)


def _bnxt_re(caps: Caps) -> tuple[Ring, Ring]:
    return _pow2_ring(caps.send_wr, 128, caps.inline, spare=129), _pow2_ring(caps.recv_wr, 128, spare=1)


def _mana(caps: Caps) -> tuple[Ring, Ring]:
    def ring(depth: int, entry_bytes: int) -> Ring:
        entry_bytes = _round_up(entry_bytes, 32)
        return Ring(depth, entry_bytes, _pow2(depth * entry_bytes), caps.inline)

    return ring(caps.send_wr, 32 + 16 * (caps.send_sge + 1)), ring(caps.recv_wr, 16 + 16 * caps.recv_sge)


def _efa(caps: Caps) -> tuple[Ring, Ring]:
    return _pow2_ring(caps.send_wr, 64, caps.inline), _plain_receive(caps)


def _rxe(caps: Caps) -> tuple[Ring, Ring]:
    inline = max(16 * caps.send_sge, caps.inline)
    return (
        _pow2_ring(caps.send_wr, _pow2(208 + inline), inline, spare=1),
        _pow2_ring(caps.recv_wr, max(64, _pow2(40 + 16 * caps.recv_sge)), spare=1),
    )


def _pvrdma(caps: Caps) -> tuple[Ring, Ring]:
    return (
        _pow2_ring(caps.send_wr, _pow2(80 + 16 * caps.send_sge), caps.inline),
        _pow2_ring(caps.recv_wr, _pow2(16 + 16 * caps.recv_sge)),
    )


def _rdmavt(caps: Caps) -> tuple[Ring, Ring]:
    send_bytes, receive_bytes = 128 + 16 * caps.send_sge, 16 + 16 * caps.recv_sge
    return (
        Ring(caps.send_wr, send_bytes, caps.send_wr * send_bytes),
        Ring(caps.recv_wr, receive_bytes, caps.recv_wr * receive_bytes),
    )


def _unknown(caps: Caps) -> tuple[Ring, Ring]:
    entry_bytes = _pow2(64 + max(16 * caps.send_sge, caps.inline))
    return _pow2_ring(caps.send_wr, entry_bytes, caps.inline), _pow2_ring(caps.recv_wr, _pow2(48 + 16 * caps.recv_sge))


@dataclass(frozen=True)
class Profile:
    rings: Callable[[Caps], tuple[Ring, Ring]]
    limits: Limits
    max_inline: int
    link_layer: Literal["infiniband", "ethernet"] = "ethernet"
    # Creation succeeds whatever inline size is asked, so only the driver's name tells that it has none.
    ignores_inline: bool = False
    # Inline data widens every send entry, and the ring has a fixed size, so depth and inline compete.
    max_send_ring_bytes: int | None = None
    queues_are_locked: bool = True
    reliable_connected: bool = True
    enforces_window_bounds: bool = False
    provides_windows: bool = True  # If not, the kernel's driver may claim them all the same.
    max_window_bytes: int = NO_SIZE_LIMIT
    # When packets are reordered, a read of several packets can fail its QP and yet complete as a success.
    reads_can_end_short: bool = False
    is_software: bool = False
    takes_dma_buf: bool = False
    resizes_cq_safely: bool = True  # If not, the provider frees the ring in use when the kernel refuses to resize it.
    # If not, it refuses a send on a QP that has failed, or flushes it only during a poll.
    flush_gives_event: bool = True
    roce_lid: int = 0  # What a RoCE port gives as its LID, though it has none.
    illustrative: tuple[str, ...] = ()  # Figures for which no source was found.

    @property
    def is_known(self) -> bool:
        """Whether its sizes are the driver's own, and no guess."""
        return self.rings is not _unknown

    @property
    def frees_slots_unpolled(self) -> bool:
        """Where the kernel works the queues. It also keeps a dead QP's completions."""
        return self.is_software or not self.queues_are_locked

    def queue_bytes(self, caps: Caps, real: Caps | None = None) -> int:
        """What the QP and its CQ take. `real` is what the driver wrote back, if that is known."""
        send, receive = self.rings(caps)
        real = real or caps
        return (
            _round_up(max(send.size_bytes, real.send_wr * send.entry_bytes), PAGE_BYTES)
            + _round_up(max(receive.size_bytes, real.recv_wr * receive.entry_bytes), PAGE_BYTES)
            + _round_up(_pow2(caps.send_wr + caps.recv_wr + 1) * CQE_BYTES, PAGE_BYTES)
        )

    def granted(self, caps: Caps) -> Caps:
        """What the driver writes back for this ask. Raises what it would raise."""
        send, receive = self.rings(caps)
        if (
            max(caps.send_wr, caps.recv_wr) > self.limits.max_qp_wr
            or max(caps.send_sge, caps.recv_sge) > self.limits.max_sge
            or (caps.inline > self.max_inline and not self.ignores_inline)
            or send.size_bytes > (self.max_send_ring_bytes or send.size_bytes)
        ):
            raise OSError(errno.EINVAL, "the device has no QP of this size")
        if not self.reliable_connected:
            raise OSError(errno.EOPNOTSUPP, "the device has no reliable connected QPs")
        inline = send.inline if self.ignores_inline else min(send.inline, self.max_inline)
        return caps._replace(send_wr=send.depth, recv_wr=receive.depth, inline=inline)


_ALL_LIMITS = ("max_qp", "max_qp_wr", "max_cqe", "max_sge", "max_mr")

PROFILES = {
    "mlx5": Profile(
        _mlx5,
        Limits(131_072, 32_768, 4_194_303, 30, 16_777_216, 16, windows=True),
        max_inline=828,
        link_layer="infiniband",
        max_send_ring_bytes=32_768 * 64,
        enforces_window_bounds=True,
        max_window_bytes=1 << 31,
        takes_dma_buf=True,
    ),
    "mlx4": Profile(
        _mlx4,
        Limits(131_000, 16_351, 4_194_303, 32, 524_032, 16, windows=True),
        max_inline=912,
        link_layer="infiniband",
        enforces_window_bounds=True,
        illustrative=("max_inline", "entry_bytes"),
    ),
    "irdma": Profile(
        _irdma,
        Limits(32_768, 4063, 1_048_575, 13, 1_048_576, 16, windows=False, max_mr_bytes=1 << 45),
        max_inline=101,
        roce_lid=1,
        takes_dma_buf=True,
        illustrative=("max_qp", "max_cqe", "max_sge", "max_mr"),
    ),
    "bnxt_re": Profile(
        _bnxt_re,
        Limits(65_536, 65_407, 1_048_575, 6, 262_144, 126, windows=True, max_mr_bytes=1 << 39),
        max_inline=96,
        provides_windows=False,
        takes_dma_buf=True,
        resizes_cq_safely=False,
        flush_gives_event=False,
        illustrative=("max_qp_wr", "max_cqe"),
    ),
    "mana": Profile(
        _mana,
        Limits(16_384, 16_384, 65_535, 30, 65_536, 16, windows=False),
        max_inline=0,
        ignores_inline=True,
        flush_gives_event=False,
        illustrative=_ALL_LIMITS,
    ),
    "efa": Profile(
        _efa,
        Limits(256, 4096, 32_768, 2, 262_144, 0, windows=False),
        max_inline=32,
        reliable_connected=False,
        takes_dma_buf=True,
        illustrative=_ALL_LIMITS,
    ),
    "rxe": Profile(
        _rxe,
        Limits(1_048_560, 1_048_576, 32_767, 32, 524_287, 128, windows=True),
        max_inline=512,
        reads_can_end_short=True,
        is_software=True,
        queues_are_locked=False,
    ),
    "pvrdma": Profile(
        _pvrdma,
        Limits(32_768, 4096, 262_144, 16, 262_144, 16, windows=False),
        max_inline=0,
        ignores_inline=True,
        illustrative=(*_ALL_LIMITS, "entry_bytes"),
    ),
    "rdmavt": Profile(
        _rdmavt,
        Limits(32_768, 16_383, 3_145_727, 96, 65_536, 16, windows=False),
        max_inline=0,
        link_layer="infiniband",
        ignores_inline=True,
        queues_are_locked=False,
        illustrative=("max_mr", "entry_bytes"),
    ),
}

# Only its pricing is ever used: a real device's limits come from the device.
UNKNOWN_DRIVER = Profile(_unknown, Limits(0, 0, 0, 0, 0, 0, windows=False), max_inline=0)
_BY_DRIVER = PROFILES | {
    "hfi1": PROFILES["rdmavt"],
    "qib": PROFILES["rdmavt"],
    "siw": replace(UNKNOWN_DRIVER, is_software=True),
    "ionic": replace(UNKNOWN_DRIVER, takes_dma_buf=True, resizes_cq_safely=False, flush_gives_event=False),
}

PROVIDER_NAMES = {"hfi1": "hfi1verbs", "qib": "ipathverbs", "pvrdma": "vmw_pvrdma"}
# By the start of the name of its file in rdma-core.
PROFILE_BY_PROVIDER = {
    f"lib{PROVIDER_NAMES.get(driver, driver)}": profile for driver, profile in _BY_DRIVER.items() if driver != "rdmavt"
}


def profile_of(driver: str) -> Profile:
    return _BY_DRIVER.get(driver, UNKNOWN_DRIVER)
