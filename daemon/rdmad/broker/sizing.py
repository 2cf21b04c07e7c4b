"""Tries one rung against the device's known limits, the books and, if it is simulated, the device itself."""

import errno
from dataclasses import replace

from rdmad.broker.books import Books
from rdmad.broker.records import Holder, Record, Seat, Wants
from rdmad.devices.device import CallFailed, Device, Quote
from rdmad.policy.ladder import Rung, classify
from rdmad.policy.ledger import Ask
from rdmad.policy.pool import Plan
from rdmad.protocol.reasons import Reason, Refusal


def quote_of(wants: Wants, seat: Seat) -> Quote:
    unpooled_block_bytes = 0 if wants.pooled else wants.block_size
    return seat.post.device.quote(seat.rung, seat.inline, wants.send_sge, wants.recv_sge, unpooled_block_bytes)


def memlock_of(holder: Holder, device: Device) -> int | None:
    return device.memlock_bytes if device.simulated else holder.facts.memlock_bytes


def is_last_rung(books: Books, rung: Rung) -> bool:
    """By the configured floors, so that a request cannot reach the kept quarter by raising its own."""
    return not rung.can_halve(books.floor)


def with_less_inline(record: Record, seat: Seat) -> Seat | None:
    """Where inline size and depth compete, inline gives way first."""
    if seat.post.device.inline_competes_with_depth and seat.inline > record.wants.min_inline:
        return replace(seat, inline=record.wants.min_inline)
    return None


def _plan(books: Books, record: Record, ask: Ask) -> Plan | Refusal:
    ledger = books.ledger
    found = ledger.check(record.holding, ask)
    if isinstance(found, Refusal) and found.reason in (Reason.MEMLOCK, Reason.QUOTA_BYTES, Reason.POOL_BUDGET):
        # Slabs that are kept only in case must not cost anybody a rung.
        holders = list(ledger.holders_with_spares) if found.reason == Reason.POOL_BUDGET else [record.holder.account]
        if any(holder.pool.spares for holder in holders):
            for holder in holders:
                ledger.release_spares(holder)
            found = ledger.check(record.holding, ask)
    return found


def try_rung(books: Books, record: Record, seat: Seat, *, take: bool) -> Seat | Refusal:
    """Returns the rung with the inline size that it gets. With `take`, one that fits is entered in the books."""
    wants, device, rung = record.wants, seat.post.device, seat.rung
    if seat.inline < wants.min_inline:
        return Refusal(
            Reason.INLINE_UNSUPPORTED, f"needs {wants.min_inline} inline bytes, and the device takes {seat.inline}"
        )
    quote = quote_of(wants, seat)
    if refusal := quote.refusal:
        narrower = with_less_inline(record, seat)
        return try_rung(books, record, narrower, take=take) if narrower else refusal
    ask = Ask(
        device.account,
        quote.price,
        wants.block_size,
        quote.price.work_requests if wants.pooled else 0,
        is_last_rung(books, rung),
        memlock_of(record.holder, device),
    )
    plan = _plan(books, record, ask) if take else books.ledger.check(record.holding, ask)
    if isinstance(plan, Refusal):
        return plan
    try:
        device.rehearse(quote.caps, quote.price, 0 if wants.pooled else max(rung) * wants.block_size)
    except CallFailed as failure:
        if failure.errno == errno.EINVAL and (narrower := with_less_inline(record, seat)):
            return try_rung(books, record, narrower, take=take)
        return classify(failure.errno or errno.EIO, failure.strerror or "")
    if take:
        if wants.pooled and not record.holding.runs:
            record.blocks_rung = rung
        books.ledger.take(record.holding, ask, plan)
    return seat
