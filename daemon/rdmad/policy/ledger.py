"""The books: what each holder and device has, and whether the host can give more.

Real exhaustion does not always end in ENOMEM. The kernel may kill another process instead, so the books refuse first.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rdmad.policy.budget import Budget
from rdmad.policy.device_account import DeviceAccount
from rdmad.policy.pool import HolderPool, Plan, Run, Slab, unregistered
from rdmad.policy.quotas import Quota
from rdmad.policy.shares import Owner, Shares
from rdmad.protocol.connections import SLAB_BYTES
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.text import size_text

# Empty slabs that a holder keeps for a while, so that closing and opening again registers nothing.
MAX_SPARE_SLABS = 2


class Pinned(NamedTuple):
    """A registration of a holder's own memory."""

    device: DeviceAccount
    size_bytes: int
    client: object = None  # The one that made it.


@dataclass(slots=True, eq=False)
class HolderAccount:
    owner: Owner = None  # Whose shares it uses.
    pool: HolderPool = field(default_factory=HolderPool)
    queue_bytes: int = 0
    # One sum for all devices, as in the kernel: memory registered on two devices counts twice.
    locked_bytes: int = 0
    pinned_bytes: int = 0
    pins: dict[str, Pinned] = field(default_factory=dict)
    quotas: tuple[Quota, ...] = ()
    qps: int = 0
    charged_bytes: int = 0  # What quotas count: queues, whole slabs, and the holder's own registered memory.

    def charge(self, qps: int, size_bytes: int) -> None:
        self.qps += qps
        self.charged_bytes += size_bytes
        for quota in self.quotas:
            quota.connections += qps
            quota.budget.shares.count(None, size_bytes)

    def count_qp(self, price: "Price", sign: int) -> None:
        self.queue_bytes += sign * price.queue_bytes
        self.locked_bytes += sign * price.locked_bytes
        self.charge(sign, sign * price.charged_bytes)

    def count_pinned(self, more_bytes: int) -> None:
        self.locked_bytes += more_bytes
        self.pinned_bytes += more_bytes
        self.charge(0, more_bytes)

    def set_quotas(self, quotas: tuple[Quota, ...]) -> None:
        """What it has moves with it, even if that passes a new limit."""
        qps, size_bytes = self.qps, self.charged_bytes
        self.charge(-qps, -size_bytes)
        self.quotas = quotas
        self.charge(qps, size_bytes)

    def quota_refusal(self, more_bytes: int, *, last_rung: bool) -> Refusal | None:
        for quota in self.quotas:
            if refusal := quota.budget.refusal(more_bytes, last_rung=last_rung):
                return refusal
        return None


@dataclass(slots=True, frozen=True)
class Price:
    """What one QP costs, rounding included."""

    work_requests: int
    queue_bytes: int
    queues_are_locked: bool  # The driver keeps the queues in the holder's own pinned memory.
    unpooled_bytes: int
    locked_bytes: int = field(init=False)
    charged_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "locked_bytes", self.queue_bytes * self.queues_are_locked + self.unpooled_bytes)
        object.__setattr__(self, "charged_bytes", self.queue_bytes + self.unpooled_bytes)


@dataclass(slots=True, eq=False)
class Holding:
    """What one connection has: a QP on a device, blocks, both or neither."""

    holder: HolderAccount
    device: DeviceAccount | None = None
    price: Price | None = None
    runs: tuple[Run, ...] = ()


@dataclass(slots=True)
class Ask:
    device: DeviceAccount
    price: Price
    block_size: int
    blocks: int  # Ignored if the connection kept its blocks.
    last_rung: bool
    memlock_bytes: int | None


def _memlock_refusal(holder: HolderAccount, more_bytes: int, limit_bytes: int | None) -> Refusal | None:
    if limit_bytes is None or not more_bytes or holder.locked_bytes + more_bytes <= limit_bytes:
        return None
    return Refusal(
        Reason.MEMLOCK,
        f"needs {size_text(more_bytes)} ({more_bytes} bytes) of locked memory, but the holder's memlock limit is "
        f"{size_text(limit_bytes)} ({limit_bytes} bytes) and {size_text(holder.locked_bytes)} of it is in use",
    )


def _qp_refusal(device: DeviceAccount, owner: Owner) -> Refusal | None:
    if (in_use := device.qps + device.unmanaged_qps) >= device.max_qp:
        return Refusal(Reason.QP_COUNT, f"{in_use} of the device's {device.max_qp} queue pairs are in use")
    why = device.qp_shares.why_no_room(owner, device.max_qp - device.unmanaged_qps, "of the device's queue pairs")
    return Refusal(Reason.QP_COUNT, why) if why else None


def _region_refusal(device: DeviceAccount, owner: Owner, more: int) -> Refusal | None:
    if not more:
        return None
    if (in_use := device.mrs + device.unmanaged_mrs) + more > device.max_mr:
        return Refusal(
            Reason.NO_MEMORY, f"needs {more} more memory regions, and {in_use} of {device.max_mr} are in use"
        )
    why = device.mr_shares.why_no_room(owner, device.max_mr - device.unmanaged_mrs, "of the device's regions", more)
    return Refusal(Reason.NO_MEMORY, why) if why else None


class Ledger:
    def __init__(self, new_slab_id: Callable[[], str], on_release: Callable[[HolderAccount, Slab], None]) -> None:
        self.queues = Budget("the queue memory budget", Reason.QUEUE_BUDGET, 0)
        self.slabs = Budget("the pool", Reason.POOL_BUDGET, 0)
        self.pins = Shares()
        self.block_bytes = 0
        self.registrations = 0
        self.slabs_made = 0
        self.registrations_made = 0
        self.holders_with_spare_slabs: dict[HolderAccount, None] = {}
        self._new_slab_id = new_slab_id
        self._on_release = on_release

    def check(self, holding: Holding, ask: Ask) -> Plan | Refusal:
        """How the ask would be met, or why it cannot be. Takes nothing."""
        device, holder = ask.device, holding.holder
        if refusal := _qp_refusal(device, holder.owner):
            return refusal
        for quota in holder.quotas:
            if refusal := quota.refusal_of_count():
                return refusal
        if holding.runs:
            plan = Plan([], 0, unregistered(holding.runs, device))
        else:
            plan = holder.pool.plan(ask.block_size, ask.blocks, device)
        locked_bytes = ask.price.locked_bytes + plan.new_registrations * SLAB_BYTES
        charged_bytes = ask.price.charged_bytes + plan.new_slabs * SLAB_BYTES
        return (
            _memlock_refusal(holder, locked_bytes, ask.memlock_bytes)
            or holder.quota_refusal(charged_bytes, last_rung=ask.last_rung)
            or self.queues.refusal(ask.price.queue_bytes, last_rung=ask.last_rung, owner=holder.owner)
            or self.slabs.refusal(plan.new_slabs * SLAB_BYTES, last_rung=ask.last_rung, owner=holder.owner)
            or _region_refusal(device, holder.owner, plan.new_registrations + bool(ask.price.unpooled_bytes))
            or plan
        )

    def take(self, holding: Holding, ask: Ask, plan: Plan) -> None:
        holder = holding.holder
        if not holding.runs:
            runs: list[Run] = []
            missing = ask.blocks
            for slab, count in plan.from_slabs:
                runs += holder.pool.take(slab, count)
                missing -= count
            while missing:
                slab = self._add_slab(holder, self._new_slab_id(), ask.block_size)
                self.slabs_made += 1
                count = min(missing, slab.free_blocks)
                runs += holder.pool.take(slab, count)
                missing -= count
            holding.runs = tuple(runs)
            self.block_bytes += ask.blocks * ask.block_size
        if plan.new_registrations:
            for slab, _, _ in holding.runs:
                self.registrations_made += self._register(holder, slab, ask.device)
        self.add_qp(holding, ask.device, ask.price)

    def add_qp(self, holding: Holding, device: DeviceAccount | None, price: Price) -> None:
        """With no device, it is only the holder's word, and is charged to nobody else."""
        holding.device, holding.price = device, price
        self._count_qp(holding.holder, device, price, +1)

    def adopt_blocks(
        self,
        holding: Holding,
        slab_id: str,
        block_size: int,
        first: int,
        count: int,
        registered_on: list[DeviceAccount],
        *,
        fetched: bool,
    ) -> None:
        """Enters blocks that an earlier run of the daemon gave out."""
        holder = holding.holder
        slab = holder.pool.slabs.get(slab_id) or self._add_slab(holder, slab_id, block_size)
        slab.fetched = fetched
        holding.runs += tuple(holder.pool.take(slab, count, first))
        self.block_bytes += count * block_size
        for device in registered_on:
            self._register(holder, slab, device)

    def _add_slab(self, holder: HolderAccount, slab_id: str, block_size: int) -> Slab:
        slab = Slab(slab_id, block_size)
        holder.pool.add(slab)
        self._count_slab(holder, slab, +1)
        return slab

    def _register(self, holder: HolderAccount, slab: Slab, device: DeviceAccount) -> bool:
        if device in slab.registered_on:
            return False
        slab.registered_on[device] = device.device_id
        self._count_registration(holder, device, +1)
        return True

    def _count_registration(self, holder: HolderAccount, device: DeviceAccount, sign: int) -> None:
        self.registrations += sign
        device.mr_shares.count(holder.owner, sign)
        holder.locked_bytes += sign * SLAB_BYTES

    def _count_qp(self, holder: HolderAccount, device: DeviceAccount | None, price: Price, sign: int) -> None:
        holder.count_qp(price, sign)
        if not device:
            return
        device.qp_shares.count(holder.owner, sign)
        if price.unpooled_bytes:
            device.mr_shares.count(holder.owner, sign)
        device.work_requests += sign * price.work_requests
        device.queue_bytes += sign * price.queue_bytes
        device.unpooled_bytes += sign * price.unpooled_bytes
        self.queues.shares.count(holder.owner, sign * price.queue_bytes)

    def raise_price(self, holding: Holding, queue_bytes: int, *, last_rung: bool) -> Refusal | None:
        """The driver rounded further than foreseen: charge for what it really allocated, if that fits."""
        device, price = holding.device, holding.price
        if not device or not price or queue_bytes <= price.queue_bytes:
            return None
        more_bytes = queue_bytes - price.queue_bytes
        over_quota = holding.holder.quota_refusal(more_bytes, last_rung=last_rung)
        if refusal := over_quota or self.queues.refusal(more_bytes, last_rung=last_rung, owner=holding.holder.owner):
            return refusal
        holding.price = replace(price, queue_bytes=queue_bytes)
        self._count_qp(holding.holder, device, price, -1)
        self._count_qp(holding.holder, device, holding.price, +1)
        return None

    def release_qp(self, holding: Holding) -> None:
        if holding.price:
            self._count_qp(holding.holder, holding.device, holding.price, -1)
            holding.device = holding.price = None

    def release_blocks(self, holding: Holding) -> None:
        holder, pool = holding.holder, holding.holder.pool
        self.block_bytes -= sum(count * slab.block_size for slab, _, count in holding.runs)
        for slab in pool.give_back(holding.runs):
            if slab.fetched and len(pool.spares) < MAX_SPARE_SLABS:
                pool.spares[slab] = None
                self.holders_with_spare_slabs[holder] = None
            else:
                self._release_slab(holder, slab)
        holding.runs = ()

    def release_spare_slabs(self, holder: HolderAccount) -> None:
        self.holders_with_spare_slabs.pop(holder, None)
        for slab in list(holder.pool.spares):
            self._release_slab(holder, slab)

    @contextlib.contextmanager
    def as_if_spare_slabs_were_released(self, holder: HolderAccount) -> Iterator[None]:
        spares = list(holder.pool.spares)
        for slab in spares:
            holder.pool.remove(slab)
            self._count_slab(holder, slab, -1)
        try:
            yield
        finally:
            for slab in spares:
                holder.pool.add(slab)
                holder.pool.spares[slab] = None
                self._count_slab(holder, slab, +1)

    def _release_slab(self, holder: HolderAccount, slab: Slab) -> None:
        holder.pool.remove(slab)
        self._count_slab(holder, slab, -1)
        self._on_release(holder, slab)

    def _count_slab(self, holder: HolderAccount, slab: Slab, sign: int) -> None:
        for device in slab.registered_on:
            self._count_registration(holder, device, sign)
        self.slabs.shares.count(holder.owner, sign * SLAB_BYTES)
        holder.charge(0, sign * SLAB_BYTES)

    def pin(self, holder: HolderAccount, pin_id: str, pin: Pinned, memlock_bytes: int | None) -> Refusal | None:
        self.unpin(holder, pin_id)
        refusal = (
            _memlock_refusal(holder, pin.size_bytes, memlock_bytes)
            or holder.quota_refusal(pin.size_bytes, last_rung=True)
            or _region_refusal(pin.device, None, 1)
        )
        if not refusal:
            self.add_pin(holder, pin_id, pin)
        return refusal

    def add_pin(self, holder: HolderAccount, pin_id: str, pin: Pinned) -> None:
        if pin_id not in holder.pins:
            holder.pins[pin_id] = pin
            self._count_pin(holder, pin, +1)

    def unpin(self, holder: HolderAccount, pin_id: str) -> None:
        if pin := holder.pins.pop(pin_id, None):
            self._count_pin(holder, pin, -1)

    def _count_pin(self, holder: HolderAccount, pin: Pinned, sign: int) -> None:
        self.pins.count(holder.owner, sign)
        holder.count_pinned(sign * pin.size_bytes)

    def forget_device(self, holder: HolderAccount, device: DeviceAccount) -> None:
        """A device is gone, and with it every registration that the holder had there."""
        for slab in holder.pool.slabs.values():
            if device in slab.registered_on:
                del slab.registered_on[device]
                self._count_registration(holder, device, -1)
        for pin_id in [pin_id for pin_id, pin in holder.pins.items() if pin.device is device]:
            self.unpin(holder, pin_id)
