"""Operations on the pool, on the memory that a holder registers itself, and on who in a process holds what."""

from rdmad.api import views
from rdmad.api.caller import Caller
from rdmad.api.operations.table import Http, operation
from rdmad.api.service import Service
from rdmad.host.slabs import make_empty_slab
from rdmad.policy.rights import Standing
from rdmad.protocol.base import ById, Empty, NoParameters
from rdmad.protocol.connections import SLAB_BYTES
from rdmad.protocol.errors import NotFound, Unavailable
from rdmad.protocol.usage import (
    Attachment,
    Cause,
    Lifeline,
    Pin,
    PinFailure,
    Pool,
    Reattachment,
    ReleasedSlabs,
    SlabDescriptor,
)


@operation("GetPool", Http("GET", "/v1/pool"), wrapper="pool", needs=Standing.STRANGER)
async def get_pool(service: Service, caller: Caller, _: NoParameters) -> Pool:
    """Shows the DMA pool, and its use by holder."""
    return views.pool(service.broker, service.reserve, caller.rights)


@operation("FetchSlab")
async def fetch_slab(service: Service, caller: Caller, which: ById) -> SlabDescriptor:
    """Sends a slab's memfd by SCM_RIGHTS. The daemon keeps no copy, so a second fetch gives other memory."""
    account = (holder := await caller.process(service)).account
    slab = account.pool.slabs.get(which.id)
    if not slab:
        raise NotFound(f"the caller has no slab {which.id}")
    # Pages are charged to whoever first touches them, and nobody can take a descriptor back. So memory that the daemon
    # has faulted in would escape every limit, and only goes to those who are under none.
    is_trusted = service.books.owner_of(holder.uid) is None and not account.quotas and not slab.fetched
    slab.fetched = True
    try:
        caller.descriptors.append(await service.reserve.take() if is_trusted else make_empty_slab())
    except OSError as error:
        raise Unavailable(f"the daemon could not make a slab: {error}") from error
    return SlabDescriptor(descriptor=0, size_bytes=SLAB_BYTES)


@operation("Attach")
async def attach(service: Service, caller: Caller, who: Attachment) -> Lifeline:
    """What this socket takes from now on is that client's, and is freed once every descriptor sent for it is closed."""
    caller.attached, descriptor = service.clients.attach(await caller.process(service), who.client)
    caller.descriptors.append(descriptor)
    return Lifeline(descriptor=0)


@operation("Reattach")
async def reattach(service: Service, caller: Caller, held: Reattachment) -> ReleasedSlabs:
    """For a holder that has lost touch with the daemon: says what it still has, and learns which slabs to unmap."""
    holder = await caller.process(service)
    service.broker.reattach(holder, held, caller.client())
    return ReleasedSlabs(released=[slab for slab in held.slabs if slab not in holder.account.pool.slabs])


@operation("Pin")
async def pin(service: Service, caller: Caller, wanted: Pin) -> Empty:
    """Enters a registration of the caller's own memory in its books, if its limits allow it."""
    service.broker.pin(await caller.process(service), wanted, caller.client())
    return Empty()


@operation("ReportPinFailure")
async def report_pin_failure(service: Service, caller: Caller, failure: PinFailure) -> Cause:
    """Counts a registration that the device or the kernel refused, and gives the likely cause."""
    holder = await caller.process(service, fresh=True)
    service.monitor.incidents.note_report(holder, "register", failure.errno)
    return Cause(**service.broker.pin_failed(holder, failure)._asdict())


@operation("Unpin")
async def unpin(service: Service, caller: Caller, which: ById) -> Empty:
    """Takes a registration out of the caller's books."""
    service.books.ledger.unpin((await caller.process(service)).account, which.id)
    return Empty()
