"""Operations on the pool, and on the memory that a holder registers itself."""

from rdmad.broker import views
from rdmad.broker.operations.table import Caller, Http, operation
from rdmad.broker.records import Holder
from rdmad.broker.service import Service
from rdmad.host.slabs import make_empty_slab
from rdmad.protocol.base import ById, Empty, NoParameters
from rdmad.protocol.connections import SLAB_BYTES
from rdmad.protocol.errors import Forbidden, NotFound, Unavailable
from rdmad.protocol.usage import Pin, Pool, Reattachment, ReleasedSlabs, SlabDescriptor


async def _process(service: Service, caller: Caller) -> Holder:
    if not caller.peer:
        raise Forbidden("this is only for holders on the socket")
    return await service.processes.holder(caller.peer)


@operation("GetPool", Http("GET", "/v1/pool"), wrapper="pool")
async def get_pool(service: Service, caller: Caller, _: NoParameters) -> Pool:
    """Shows the DMA pool, and its use by holder."""
    return views.pool(service.broker, service.reserve)


@operation("FetchSlab")
async def fetch_slab(service: Service, caller: Caller, which: ById) -> SlabDescriptor:
    """Sends a slab's memfd by SCM_RIGHTS. The daemon keeps no copy, so a second fetch gives other memory."""
    slab = (await _process(service, caller)).account.pool.slabs.get(which.id)
    if not slab:
        raise NotFound(f"the caller has no slab {which.id}")
    # A holder that fetches again and again must neither drain the reserve nor run up the daemon's memory.
    was_fetched, slab.fetched = slab.fetched, True
    try:
        caller.descriptors.append(make_empty_slab() if was_fetched else await service.reserve.take())
    except OSError as error:
        raise Unavailable(f"the daemon could not make a slab: {error}") from error
    return SlabDescriptor(descriptor=0, size_bytes=SLAB_BYTES)


@operation("Reattach")
async def reattach(service: Service, caller: Caller, held: Reattachment) -> ReleasedSlabs:
    """For a holder that has lost touch with the daemon: says what it still has, and learns which slabs to unmap."""
    holder = await _process(service, caller)
    service.broker.reattach(holder, held)
    return ReleasedSlabs(released=[slab for slab in held.slabs if slab not in holder.account.pool.slabs])


@operation("Pin")
async def pin(service: Service, caller: Caller, wanted: Pin) -> Empty:
    """Enters a registration of the caller's own memory in its books, if its limits allow it."""
    service.broker.pin(await _process(service, caller), wanted)
    return Empty()


@operation("Unpin")
async def unpin(service: Service, caller: Caller, which: ById) -> Empty:
    """Takes a registration out of the caller's books."""
    service.books.ledger.unpin((await _process(service, caller)).account, which.id)
    return Empty()
