"""The books of programs under `rdmactl run`.

Nothing here is stored: a program reports it all again after a restart. What it says counts only against its own
quotas. The devices' counts come from the kernel, and so a false report cannot take the host's budgets from others.
"""

import errno
import functools
from ipaddress import IPv6Address
from typing import Any

from rdmad.broker.books import Books
from rdmad.broker.records import MAX_WANTS_SHARED, BookedDevice, Booking, Holder, Placement, Run, Wants
from rdmad.broker.states import State
from rdmad.devices.device import Device
from rdmad.devices.placement import Hints
from rdmad.devices.pool import DevicePool
from rdmad.devices.probe import deepest_probed
from rdmad.policy import leases
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import Holding, Price
from rdmad.policy.paths import Known
from rdmad.protocol.devices import Gid
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.runs import (
    Amount,
    AskedCaps,
    AskedQp,
    MadeQp,
    PriceRequest,
    QpLimits,
    RunChanges,
    RunLease,
    RunRung,
)
from rdmad.verbs.interface import Caps
from rdmad.verbs.profiles import Profile

MAX_QPS_OF_ONE_RUN = 131_072
MAX_PRICES_CACHED = 1024

# The program chooses the port and the addresses itself.
_NO_HINTS, _NOTHING_KNOWN = Hints(None, None), Known()
_NO_GID = Gid(index=0, address=IPv6Address("::"), type="ib", netdev=None)


def caps_of(asked: AskedCaps, rung: AskedCaps | RunRung | MadeQp) -> Caps:
    return Caps(rung.send_wr, rung.recv_wr, rung.inline, asked.send_sge, asked.recv_sge)


@functools.lru_cache(MAX_PRICES_CACHED)
def _price(profile: Profile, asked: AskedCaps, made: Caps) -> Price:
    block_bytes = made.send_wr * asked.inline if made.inline < asked.inline else 0
    return Price(made.send_wr + made.recv_wr, profile.queue_bytes(made), profile.queues_are_locked, block_bytes)


@functools.lru_cache(MAX_WANTS_SHARED)
def _wants(asked: AskedCaps) -> Wants:
    floor = {"min_send_wr": asked.send_wr, "min_recv_wr": asked.recv_wr}
    unused = dict.fromkeys(("block_size", "traffic_class", "service_level"), 0)
    # A program's own QP need not keep to the bounds of a request.
    fields: dict[str, Any] = asked.model_dump() | floor | unused
    return Wants.model_construct(pooled=False, fallback=False, **fields)


def _deepest(device: Device, asked: AskedCaps) -> Rung:
    caps = caps_of(asked, asked)
    probed = device.deepest(caps if asked.inline <= device.probed.max_inline else caps._replace(inline=0))
    # The probe stops at some depth, and the device may well take more.
    return Rung(
        *(
            device.limits.max_qp_wr
            if most == deepest_probed(device.limits) and depth <= device.limits.max_qp_wr
            else most
            for depth, most in zip((asked.send_wr, asked.recv_wr), probed, strict=True)
        )
    )


def _cause(made: MadeQp) -> Reason | None:
    if made.errno == errno.EINVAL:
        return Reason.INLINE_UNSUPPORTED if made.inline < made.asked.inline else Reason.DEVICE_LIMIT
    return Reason.NO_MEMORY if made.errno else Reason.QUOTA_BYTES if made.met_quota else None


class Runs:
    def __init__(self, books: Books, devices: DevicePool) -> None:
        self._books = books
        self._devices = devices

    def start(self, holder: Holder, number: int) -> Run:
        if holder.run:
            self.end(holder.run)
        holder.run = Run(holder, number)
        return holder.run

    def end(self, run: Run) -> None:
        if not run.has_ended:
            for serial in list(run.qps):
                self._remove(run, serial)
            self._set_regions(run, 0)
            self._set_lease(run, 0, 0)
            run.holder.run = None
            self._books.store()

    def limits(self, qp: AskedQp) -> QpLimits:
        device, floor = self._devices.named(qp.device), self._books.floor
        is_kept_out = bool(self._devices.why_kept_out(device)) if device else self._books.config.monitor_only
        is_wanted = self._devices.is_wanted(qp.device)
        found = QpLimits(
            may_cut=is_wanted and not is_kept_out,
            min_send_wr=floor.send_wr,
            min_recv_wr=floor.recv_wr,
            # Its probe may be yet to come.
            lasting=is_kept_out or not is_wanted or bool(device and not device.unusable_because),
        )
        if not device or device.unusable_because:
            return found
        deepest, profile = _deepest(device, qp.asked), device.profile
        return found.model_copy(
            update={
                "probed": True,
                "max_send_wr": deepest.send_wr,
                "max_recv_wr": deepest.recv_wr,
                "max_sge": device.limits.max_sge,
                "max_inline": device.probed.max_inline,
                "ignores_inline": profile.ignores_inline,
                "software": profile.frees_slots_unpolled,
                "can_resize_cq": profile.resizes_cq_safely,
                "flush_gives_event": profile.flush_gives_event,
            }
        )

    def prices(self, qp: PriceRequest) -> list[int]:
        device = self._devices.named(qp.device)
        return [
            _price(device.profile, qp.asked, caps_of(qp.asked, each)).charged_bytes if device else 0
            for each in qp.rungs
        ]

    def report(self, run: Run, changes: RunChanges) -> None:
        books, holder = self._books, run.holder
        if books.config.monitor_only:
            return
        by_name = {booked.device.name: booked for booked in books.devices.values()}
        for serial in (*changes.gone, *(made.serial for made in changes.made)):
            self._remove(run, serial)
        self._set_lease(run, 0, 0)
        for made in changes.made:
            if made.device in by_name and made.serial not in run.qps and self._has_room(run):
                self._add(run, by_name[made.device], made)
        region_bytes = sum(each.size_bytes for each in changes.regions if each.device in by_name)
        # It shares its quotas with others, so it is not believed beyond what the kernel would let it pin.
        most_bytes = holder.facts.memlock_bytes
        self._set_regions(run, region_bytes if most_bytes is None else min(region_bytes, most_bytes))
        promised = leases.room(holder.account, changes.promised)
        self._set_lease(run, promised.qps, promised.size_bytes)
        holder.peak_locked_bytes = max(holder.peak_locked_bytes, holder.account.locked_bytes)
        books.store()

    def lease(self, run: Run, need: Amount | None = None, *, optional: bool = False) -> RunLease:
        account = run.holder.account
        is_limited = leases.is_limited(account) and not self._books.config.monitor_only
        if not is_limited:
            return RunLease(limited=False)
        need = need or Amount()
        spare = leases.spare_beyond(account, need, optional=optional)
        if isinstance(spare, Refusal):
            run.last_refusal = spare
            return RunLease(limited=True, refused=True)
        if need.qps or need.size_bytes:
            qps, size_bytes = run.leased
            self._set_lease(run, qps + need.qps + spare.qps, size_bytes + need.size_bytes + spare.size_bytes)
        return RunLease(limited=True, spare_qps=spare.qps, spare_bytes=spare.size_bytes)

    def _add(self, run: Run, booked: BookedDevice, made: MadeQp) -> None:
        books, holder, size, reason = self._books, run.holder, caps_of(made.asked, made), _cause(made)
        name, wants = f"run-{holder.pid}-{run.number:x}-{made.serial}", _wants(made.asked)
        qp = Booking(books.next_serial(), name, holder, wants, _NO_HINTS, Holding(holder.account), None, State.REPORTED)
        qp.cause = Refusal(reason, "") if reason else None
        run.qps[made.serial] = qp
        books.enter(qp)
        books.ledger.add_qp(qp.holding, None, _price(booked.device.profile, made.asked, size))
        books.place(qp, Placement(booked, 0, _NO_GID, 0, Rung(size.send_wr, size.recv_wr), size.inline, _NOTHING_KNOWN))
        books.shortfalls.note(qp)

    def _remove(self, run: Run, serial: int) -> None:
        # It may have gone with its device.
        if (qp := run.qps.pop(serial, None)) and qp.state is State.REPORTED:
            self._books.remove_booking(qp)

    def _has_room(self, run: Run) -> bool:
        """Past a quota, a program that keeps to its leases makes no QP. One that does not is not believed."""
        is_at_quota = any(quota.refusal_of_count() for quota in run.holder.account.quotas)
        return not (len(run.qps) >= MAX_QPS_OF_ONE_RUN or is_at_quota or self._books.why_no_row(run.holder))

    @staticmethod
    def _set_regions(run: Run, size_bytes: int) -> None:
        run.holder.account.count_pinned(size_bytes - run.region_bytes)
        run.region_bytes = size_bytes

    @staticmethod
    def _set_lease(run: Run, qps: int, size_bytes: int) -> None:
        run.holder.account.charge(qps - run.leased[0], size_bytes - run.leased[1])
        run.leased = qps, size_bytes
