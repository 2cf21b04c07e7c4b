"""The books of programs under `rdmactl run`.

Nothing here is stored: a program reports it all again after a restart. What it says counts only against its own
quotas. The devices' counts come from the kernel, and so a false report cannot take the host's budgets from others.
"""

import errno
import functools
from ipaddress import IPv6Address

from rdmad.broker.books import Books
from rdmad.broker.records import MAX_WANTS_SHARED, BookedDevice, Booking, Holder, Placement, Run, Wants
from rdmad.broker.states import State
from rdmad.devices.device import Device
from rdmad.devices.placement import Hints
from rdmad.devices.pool import DevicePool
from rdmad.devices.probe import deepest_probed
from rdmad.policy import elastic, leases
from rdmad.policy.elastic import Size
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import Holding, Price
from rdmad.policy.paths import Known
from rdmad.protocol.devices import Gid
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.protocol.runs import Amount, AskedCaps, MadeQp, PlannedRung, PlanRequest, RunChanges, RunLadder, RunLease
from rdmad.verbs.interface import Caps
from rdmad.verbs.profiles import Profile

MAX_QPS_OF_ONE_RUN = 131_072
MAX_PRICES_CACHED = 1024

# The program chooses the port and the addresses itself.
_NO_HINTS, _NOTHING_KNOWN = Hints(None, None), Known()
_NO_GID = Gid(index=0, address=IPv6Address("::"), type="ib", netdev=None)


def size_of(caps: AskedCaps | MadeQp) -> Size:
    return Size(caps.send_wr, caps.recv_wr, caps.inline)


def caps_of(asked: AskedCaps, size: Size) -> Caps:
    return Caps(*size, asked.send_sge, asked.recv_sge)


@functools.lru_cache(MAX_PRICES_CACHED)
def _price(profile: Profile, asked: AskedCaps, size: Size) -> Price:
    block_bytes = size.send_wr * asked.inline if size.inline < asked.inline else 0
    return Price(
        size.send_wr + size.recv_wr, profile.queue_bytes(caps_of(asked, size)), profile.queues_are_locked, block_bytes
    )


@functools.lru_cache(MAX_WANTS_SHARED)
def _wants(asked: AskedCaps) -> Wants:
    floor = {"min_send_wr": asked.send_wr, "min_recv_wr": asked.recv_wr}
    unused = dict.fromkeys(("block_size", "traffic_class", "service_level"), 0)
    # A program's own QP need not keep to the bounds of a request.
    return Wants.model_construct(pooled=False, fallback=False, **asked.model_dump() | floor | unused)


def _top(device: Device, asked: AskedCaps, inline: int) -> Size:
    deepest = device.deepest(caps_of(asked, size_of(asked)._replace(inline=inline)))
    # The probe stops at some depth, and the device may well take more.
    send_wr, recv_wr = (
        depth if depth <= (device.limits.max_qp_wr if probed == deepest_probed(device.limits) else probed) else probed
        for depth, probed in zip((asked.send_wr, asked.recv_wr), deepest, strict=True)
    )
    return Size(send_wr, recv_wr, inline)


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

    def plan(self, request: PlanRequest) -> RunLadder:
        asked, sizes = request.asked, [size_of(request.asked)]
        if not (device := self._devices.named(request.device)):
            rung = PlannedRung(**sizes[0]._asdict(), price_bytes=0)
            return RunLadder(rungs=[rung], lasting=not self._devices.is_wanted(request.device))
        ignores_inline = device.profile.ignores_inline
        inline = elastic.inline_for(
            request, elastic.Abilities(device.limits.max_sge, device.probed.max_inline, ignores_inline)
        )
        if inline is not None and not self._devices.why_unusable(device):
            sizes = elastic.ladder(
                request, _top(device, asked, inline), self._books.floor, ignores_inline=ignores_inline
            )
        return RunLadder(
            rungs=[
                PlannedRung(**size._asdict(), price_bytes=_price(device.profile, asked, size).charged_bytes)
                for size in sizes
            ],
            # Its probe may be yet to come.
            lasting=not (request.elastic and device.unusable_because) or bool(self._devices.why_kept_out(device)),
            software=device.profile.is_software or not device.profile.queues_are_locked,
            can_resize_cq=device.profile.resizes_cq_safely,
            flush_gives_event=device.profile.flush_gives_event,
        )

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
        books, holder, size, reason = self._books, run.holder, size_of(made), _cause(made)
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
