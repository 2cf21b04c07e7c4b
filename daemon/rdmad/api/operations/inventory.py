"""Operations that show the daemon, its devices and its holders, and the one that injects faults."""

from collections.abc import Iterator
from functools import partial

from rdmad.api import pages
from rdmad.api.caller import Caller
from rdmad.api.operations.table import Http, operation
from rdmad.api.service import Service
from rdmad.broker.device_view import device_view
from rdmad.broker.records import BookedDevice, Booking
from rdmad.monitor import holder_views
from rdmad.monitor.census import Entry
from rdmad.monitor.rehearsal import made_up_traces
from rdmad.policy.rights import Standing
from rdmad.protocol.base import ByName, Empty, NoParameters, Page
from rdmad.protocol.devices import Device, DeviceQuery, Fault
from rdmad.protocol.errors import Forbidden, NotFound
from rdmad.protocol.events import Event
from rdmad.protocol.usage import Holder, HolderQuery, Status


class DevicePage(Page[Device]):
    pass


class HolderPage(Page[Holder]):
    pass


@operation("GetStatus", Http("GET", "/v1/status"), wrapper="status", needs=Standing.STRANGER)
async def get_status(service: Service, caller: Caller, _: NoParameters) -> Status:
    """Shows the daemon's totals and budgets."""
    return service.status.view(caller.rights)


@operation("ListDevices", Http("GET", "/v1/devices"), needs=Standing.STRANGER)
async def list_devices(service: Service, caller: Caller, query: DeviceQuery) -> DevicePage:
    """Lists devices, with their ports."""

    def keep(booked: BookedDevice) -> bool:
        states = (port.state for port in booked.device.ports.values())
        return query.device in (None, booked.device.name) and (not query.state or query.state in states)

    view = partial(device_view, service.broker)
    return DevicePage.model_validate(
        await pages.oldest_first(caller, service.books.devices.values(), query, view, keep)
    )


@operation("GetDevice", Http("GET", "/v1/devices/{name}"), wrapper="device", needs=Standing.STRANGER)
async def get_device(service: Service, caller: Caller, which: ByName) -> Device:
    """Shows one device, found by its name or its id."""
    devices = service.broker.devices
    device = devices.named(which.name) or devices.by_id.get(which.name)
    if not device:
        raise NotFound(f"there is no device {which.name}")
    return device_view(service.broker, service.books.devices[device.id])


@operation("ListHolders", Http("GET", "/v1/holders"), needs=Standing.USER)
async def list_holders(service: Service, caller: Caller, query: HolderQuery) -> HolderPage:
    """Lists those who hold something, with or without rdmad, or the last ones that exited."""
    census = service.monitor.census
    await census.refresh()
    await caller.turn()
    found = await pages.searched(
        caller,
        census.departed.values() if query.state == "exited" else census.entries(),
        query,
        holder_views.holder,
        lambda entry: caller.rights.may_see(entry.uid) and _matches(entry, query),
        texts=holder_views.texts,
        rank=holder_views.rank,
    )
    return HolderPage.model_validate(found)


def _matches(entry: Entry, query: HolderQuery) -> bool:
    def listed() -> Iterator[Booking]:
        return (each for each in (entry.managed.bookings if entry.managed else ()) if each.is_listed)

    return (
        query.holder in (None, entry.name)
        and (not query.transport or any(booking.on_tcp == (query.transport == "tcp") for booking in listed()))
        and (
            not query.device
            or bool(entry.seen and query.device in entry.seen.objects)
            or any(booking.placement and booking.placement.booked.device.name == query.device for booking in listed())
        )
    )


@operation("GetHolder", Http("GET", "/v1/holders/{name}"), wrapper="holder", needs=Standing.USER)
async def get_holder(service: Service, caller: Caller, which: ByName) -> Holder:
    """Shows one live holder."""
    await service.monitor.census.refresh()
    await caller.turn()
    for entry in service.monitor.census.entries():
        if entry.name == which.name and caller.rights.may_see(entry.uid):
            return holder_views.holder(entry)
    raise NotFound(f"there is no holder {which.name}")


@operation("InjectFault", Http("POST", "/v1/sim/devices/{name}/faults"))
async def inject_fault(service: Service, caller: Caller, fault: Fault) -> Empty:
    """Makes a simulated device misbehave, or restores it."""
    if not caller.is_administrator:
        raise Forbidden("only root and the daemon's own user may inject faults")
    if not service.simulator:
        raise NotFound("there are no simulated devices: the daemon runs without --simulate")
    device = service.simulator.named(fault.name)
    stall_before = device.stall
    service.books.revoke_spare_qps()  # Else the next connection might not meet the fault.
    service.books.store()
    service.simulator.inject(fault)
    if fault.kind == "mad_flood" and fault.mgmt_class:
        await service.mads.flood(device, fault.port, fault.mgmt_class, fault.count, fault.source_lid)
    if fault.kind == "refuse":
        for trace, way in made_up_traces(fault, device):
            service.monitor.add(trace, way)
    if fault.id or device.stall != stall_before:
        service.books.events.publish(
            Event(
                kind="fault_injected",
                device=device.name,
                device_id=device.id,
                detail=fault.kind,
                fault=fault.id,
                stall=device.stall,
            )
        )
    return Empty()
