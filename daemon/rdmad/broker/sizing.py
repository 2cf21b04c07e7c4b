"""Tries one rung against the device's known limits, the books and, if it is simulated, the device itself."""

import errno

from rdmad.broker.books import Books
from rdmad.broker.records import Holder, Record, Seat, Wants
from rdmad.devices.device import CallFailed, Device
from rdmad.policy.ladder import Rung, classify
from rdmad.policy.ledger import Ask, Price
from rdmad.policy.pool import Plan
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.interface import Caps


def caps_of(record: Record, seat: Seat) -> Caps:
    return Caps(*seat.rung, seat.inline, record.wants.send_sge, record.wants.recv_sge)


def price_of(wants: Wants, device: Device, caps: Caps) -> Price:
    return device.price(caps, 0 if wants.pooled else (caps.send_wr + caps.recv_wr) * wants.block_size)


def memlock_of(holder: Holder, device: Device) -> int | None:
    return device.memlock_bytes if device.simulated else holder.facts.memlock_bytes


def is_last_rung(books: Books, rung: Rung) -> bool:
    """By the configured floors, so that a request cannot reach the kept quarter by raising its own."""
    sizing = books.config.sizing
    return not rung.can_halve(sizing.min_send_wr, sizing.min_recv_wr)


def with_less_inline(record: Record, seat: Seat) -> Seat | None:
    """Where inline size and depth compete, inline gives way first."""
    if seat.post.device.inline_competes_with_depth and seat.inline > record.wants.min_inline:
        return seat._replace(inline=record.wants.min_inline)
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
    caps = caps_of(record, seat)
    if refusal := device.refusal_of_size(caps):
        narrower = with_less_inline(record, seat)
        return try_rung(books, record, narrower, take=take) if narrower else refusal
    blocks = rung.send_wr + rung.recv_wr
    ask = Ask(
        device.account,
        price_of(wants, device, caps),
        wants.block_size,
        blocks if wants.pooled else 0,
        is_last_rung(books, rung),
        memlock_of(record.holder, device),
    )
    plan = _plan(books, record, ask) if take else books.ledger.check(record.holding, ask)
    if isinstance(plan, Refusal):
        return plan
    try:
        device.rehearse(caps, ask.price, 0 if wants.pooled else max(rung) * wants.block_size)
    except CallFailed as failure:
        if failure.errno == errno.EINVAL and (narrower := with_less_inline(record, seat)):
            return try_rung(books, record, narrower, take=take)
        return classify(failure.errno or errno.EIO, failure.strerror or "")
    if take:
        if wants.pooled and not record.holding.runs:
            record.blocks_rung = rung
        books.ledger.take(record.holding, ask, plan)
    return seat
