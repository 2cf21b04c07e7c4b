"""The device itself, against rdmad's profile of its driver. All of it blocks."""

import contextlib
import os

from rdmad.cli.selftest.checks import NO_PORT, Failed, Outcome, compared
from rdmad.cli.selftest.loopback import BLOCK_BYTES, Address, Loopback
from rdmad.client.core.pieces import Columns
from rdmad.protocol.devices import Device
from rdmad.verbs.interface import Access, Caps, Context, Status
from rdmad.verbs.profiles import profile_of

# They fall on both sides of powers of two, where drivers round differently.
SIZES_ASKED = (Caps(1, 1), Caps(16, 48), Caps(64, 192, 32), Caps(100, 100), Caps(255, 255, 0, 2, 2), Caps(1024, 1024))

_BYTES = b"8 bytes!"


def limits(context: Context, device: Device, address: Address | None) -> Outcome:
    profile = profile_of(device.driver)
    found = context.limits._asdict() | {"max_inline": device.max_inline, "windows": device.windows}
    del found["max_srq_wr"]
    if not profile.is_known:
        figures = ", ".join(f"{name} {value}" for name, value in found.items())
        return Outcome("differs", f"rdmad has no profile of this driver. It has {figures}")
    windows = profile.limits.windows and profile.provides_windows
    expected = profile.limits._asdict() | {"max_inline": profile.max_inline, "windows": windows}
    differences = [
        f"{name} is {value}, not {expected[name]}" for name, value in found.items() if value != expected[name]
    ]
    return compared(differences, f"all {len(found)} are as in the profile")


def _size_text(caps: Caps) -> str:
    return f"{caps.send_wr}/{caps.recv_wr} with {caps.inline} inline"


def rounding(context: Context, device: Device, address: Address | None) -> Outcome:
    profile, differences = profile_of(device.driver), []
    with contextlib.closing(context.create_cq(2, None)) as cq:
        for asked in (each._replace(inline=min(each.inline, device.max_inline)) for each in SIZES_ASKED):
            try:
                with contextlib.closing(context.create_qp(cq, asked)) as qp:
                    found = _size_text(qp.caps)
            except OSError as error:
                found = str(error.strerror)
            expected = (
                "known"
                if not profile.is_known
                else _size_text(profile.granted(asked._replace(inline=min(asked.inline, profile.max_inline))))
            )
            if found != expected:
                differences.append(f"{_size_text(asked)} gives {found}, not {expected}")
    return compared(differences, f"{len(SIZES_ASKED)} QPs have the sizes that the profile gives")


def inline(context: Context, device: Device, address: Address | None) -> Outcome:
    if not address or not device.max_inline:
        return Outcome("skipped", "the device has no inline data") if address else NO_PORT
    size_bytes = min(device.max_inline, BLOCK_BYTES)
    with Loopback() as pair:
        sender, receiver = pair.connect(context, address, Caps(1, 1, size_bytes))
        sender.memory[:size_bytes] = message = os.urandom(size_bytes)
        # A driver that only pretends to copy the data needs the key.
        sender.qp.build_send_ring([(sender.blocks, sender.region.lkey ^ 0xFF)], BLOCK_BYTES)
        sender.qp.post_sends(0, 1, size_bytes, 1, inline=True)
        sender.memory[:size_bytes] = bytes(size_bytes)
        pair.require_success(sender, "an inline send with no valid key")
        pair.require_success(receiver, "its receive")
        if receiver.memory[:size_bytes] != message:
            raise Failed("inline data was read after the post had returned")
    return Outcome("ok", f"{size_bytes} bytes are copied as they are posted")


def _stray_write_lands(context: Context, address: Address, *, invalidates: bool) -> bool:
    """Writes to a window, and then beside it or after its end. A refused write ends the QP, so each needs its own."""
    memory = bytearray(2 * BLOCK_BYTES)
    with Loopback() as pair:
        writer, owner = pair.connect(context, address, Caps(4, 4))
        region = pair.keep(context.register(memoryview(memory), Access.LOCAL_WRITE | Access.MW_BIND))
        window = pair.keep(context.create_window())
        owner.qp.post_bind(window, region, region.address, BLOCK_BYTES, Access.REMOTE_WRITE, 1)
        pair.require_success(owner, "a bind")
        writer.memory[: len(_BYTES)] = _BYTES

        def write(offset: int) -> None:
            source = writer.region.address, writer.region.lkey
            writer.qp.post_transfers(
                True, Columns.of([(0, offset, len(_BYTES))]), source, region.address, window.rkey, 1
            )

        write(0)
        pair.require_success(writer, "a write to a window")
        if not memory.startswith(_BYTES):
            raise Failed("a write to a window completed, and did not land")
        if invalidates:
            owner.qp.post_invalidate(window, 2)
            pair.require_success(owner, "an invalidation")
        write(len(_BYTES) if invalidates else BLOCK_BYTES)
        return pair.status(writer) == Status.SUCCESS or memory.count(_BYTES) > 1


def windows(context: Context, device: Device, address: Address | None) -> Outcome:
    if not address or not device.windows:
        return Outcome("skipped", "the device has no type-2 windows") if address else NO_PORT
    if _stray_write_lands(context, address, invalidates=True):
        raise Failed("the key of an invalidated window still lets a write in")
    enforces = not _stray_write_lands(context, address, invalidates=False)
    if enforces == profile_of(device.driver).enforces_window_bounds:
        return Outcome("ok", f"they bind and invalidate, and their bounds are {'' if enforces else 'not '}enforced")
    if enforces:
        return Outcome("differs", "their bounds are enforced, which the profile does not rely on")
    raise Failed("a write beyond a window's end lands, and rdmad relies on this driver to refuse it")
