"""Operations that show the daemon, its devices and its holders, and the one that injects faults."""

from functools import partial

from rdmad.broker import views
from rdmad.broker.operations.table import Caller, Http, operation
from rdmad.broker.service import Service
from rdmad.protocol.base import ByName, Empty, NoParameters, Page
from rdmad.protocol.devices import Device, DeviceQuery, Fault
from rdmad.protocol.errors import Forbidden, NotFound
from rdmad.protocol.usage import Holder, HolderQuery, Status


class DevicePage(Page[Device]):
    pass


class HolderPage(Page[Holder]):
    pass


@operation("GetStatus", Http("GET", "/v1/status"), wrapper="status")
async def get_status(service: Service, caller: Caller, _: NoParameters) -> Status:
    """Shows the daemon's totals and budgets."""
    return views.status(service.broker, simulated=service.simulator is not None, ready=service.ready.is_set())


@operation("ListDevices", Http("GET", "/v1/devices"))
async def list_devices(service: Service, caller: Caller, query: DeviceQuery) -> DevicePage:
    """Lists devices, with their ports."""
    rows = (
        post
        for post in service.books.posts.values()
        if query.device in (None, post.device.name)
        and (not query.state or any(port.state == query.state for port in post.device.ports.values()))
    )
    return DevicePage.model_validate(views.page(rows, query, partial(views.device, service.broker)))


@operation("GetDevice", Http("GET", "/v1/devices/{name}"), wrapper="device")
async def get_device(service: Service, caller: Caller, which: ByName) -> Device:
    """Shows one device, found by its name or its id."""
    devices = service.broker.devices
    device = devices.named(which.name) or devices.by_id.get(which.name)
    if not device:
        raise NotFound(f"there is no device {which.name}")
    return views.device(service.broker, service.books.posts[device.id])


@operation("ListHolders", Http("GET", "/v1/holders"))
async def list_holders(service: Service, caller: Caller, query: HolderQuery) -> HolderPage:
    """Lists those who hold something."""
    books = service.books
    rows = [each for each in books.holders.values() if each.holds_something and query.holder in (None, each.name)]
    if query.device:
        posts = [post for post in books.posts.values() if post.device.name == query.device]
        present = {record.holder for post in posts for record in post.records}
        rows = [each for each in rows if each in present]
    return HolderPage.model_validate(views.page(rows, query, views.holder))


@operation("GetHolder", Http("GET", "/v1/holders/{name}"), wrapper="holder")
async def get_holder(service: Service, caller: Caller, which: ByName) -> Holder:
    """Shows one holder."""
    holder = service.books.holders.get(which.name)
    if not holder:
        raise NotFound(f"there is no holder {which.name}")
    return views.holder(holder)


@operation("InjectFault", Http("POST", "/v1/sim/devices/{name}/faults"))
async def inject_fault(service: Service, caller: Caller, fault: Fault) -> Empty:
    """Makes a simulated device misbehave, or restores it."""
    if not caller.is_administrator:
        raise Forbidden("only root and the daemon's own user may inject faults")
    if not service.simulator:
        raise NotFound("there are no simulated devices: the daemon runs without --simulate")
    service.simulator.inject(fault)
    if fault.kind == "mad_flood" and fault.mgmt_class:
        device = service.simulator.devices[fault.name]
        await service.mads.flood(device, fault.port, fault.mgmt_class, fault.count, fault.source_lid)
    return Empty()
