"""Tries one rung against the device's known limits, the books and, if it is simulated, the device itself."""

import errno
from contextlib import ExitStack
from dataclasses import replace

from rdmad.broker.books import Books
from rdmad.broker.records import Booking, Holder, Placement, Wants
from rdmad.devices.device import CallFailed, Device, Quote
from rdmad.diagnosis.classifier import refusal_of
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import Ask
from rdmad.policy.pool import Plan
from rdmad.protocol.reasons import Reason, Refusal


def quote_of(wants: Wants, placement: Placement) -> Quote:
    unpooled_block_bytes = 0 if wants.pooled else wants.block_size
    return placement.booked.device.quote(
        placement.rung, placement.inline, wants.send_sge, wants.recv_sge, unpooled_block_bytes
    )


def memlock_of(holder: Holder, device: Device) -> int | None:
    return device.memlock_bytes if device.simulated else holder.facts.memlock_bytes


def is_last_rung(books: Books, rung: Rung) -> bool:
    """By the configured floors, so that a request cannot reach the kept quarter by raising its own."""
    return not rung.can_halve(books.floor)


def with_less_inline(booking: Booking, placement: Placement) -> Placement | None:
    """Where inline size and depth compete, inline gives way first."""
    if placement.booked.device.inline_competes_with_depth and placement.inline > booking.wants.min_inline:
        return replace(placement, inline=booking.wants.min_inline)
    return None


def _plan(books: Books, booking: Booking, ask: Ask, trial: ExitStack | None) -> Plan | Refusal:
    ledger = books.ledger
    found = ledger.check(booking.holding, ask)
    if isinstance(found, Refusal) and found.reason in (Reason.MEMLOCK, Reason.QUOTA_BYTES, Reason.POOL_BUDGET):
        # Slabs that are kept only in case must not cost anybody a rung.
        holders = (
            list(ledger.holders_with_spare_slabs) if found.reason == Reason.POOL_BUDGET else [booking.holder.account]
        )
        if any(holder.pool.spares for holder in holders):
            for holder in holders:
                if trial:
                    trial.enter_context(ledger.as_if_spare_slabs_were_released(holder))
                else:
                    ledger.release_spare_slabs(holder)
            found = ledger.check(booking.holding, ask)
    return found


def try_rung(
    books: Books, booking: Booking, placement: Placement, trial: ExitStack | None = None
) -> Placement | Refusal:
    """Returns the rung with the inline size that it gets. One that fits is entered in the books.

    In a `trial` nothing is entered, and what was changed to make room is put back when the trial ends.
    """
    wants, device, rung = booking.wants, placement.booked.device, placement.rung
    if placement.inline < wants.min_inline:
        return Refusal(
            Reason.INLINE_UNSUPPORTED, f"needs {wants.min_inline} inline bytes, and the device takes {placement.inline}"
        )
    quote = quote_of(wants, placement)
    if refusal := quote.refusal:
        narrower = with_less_inline(booking, placement)
        return try_rung(books, booking, narrower, trial) if narrower else refusal
    ask = Ask(
        device.account,
        quote.price,
        wants.block_size,
        quote.price.work_requests if wants.pooled else 0,
        is_last_rung(books, rung),
        memlock_of(booking.holder, device),
    )
    plan = _plan(books, booking, ask, trial)
    if isinstance(plan, Refusal):
        return plan
    try:
        device.rehearse(quote.caps, quote.price, 0 if wants.pooled else max(rung) * wants.block_size)
    except CallFailed as failure:
        if failure.errno == errno.EINVAL and (narrower := with_less_inline(booking, placement)):
            return try_rung(books, booking, narrower, trial)
        return refusal_of(failure.errno or errno.EIO, failure.strerror or "")
    if not trial:
        if wants.pooled and not booking.holding.runs:
            booking.blocks_rung = rung
        books.ledger.take(booking.holding, ask, plan)
    return placement
