"""Simulated devices, and the faults that they take."""

import contextlib
import dataclasses
import errno
import functools
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator
from ipaddress import IPv6Address

from rdmad.config import settings as config
from rdmad.devices.device import MAX_QUOTES_CACHED, CallFailed, Device
from rdmad.devices.pool import DevicePool
from rdmad.devices.probe import probe
from rdmad.policy.ledger import Price
from rdmad.protocol.devices import FIELDS_NEEDED, STAGES_THAT_BLOCK, Cabling, Fault, Gid, Port, Stall
from rdmad.protocol.errors import Conflict, Invalid, NotFound
from rdmad.verbs.interface import Caps
from rdmad.verbs.profiles import PAGE_BYTES, PROFILES, Profile
from rdmad.verbs.simulated.context import Context

_LINK_LOCAL = 0xFE80 << 112
_DOCUMENTATION_NETWORK = int(IPv6Address("::ffff:198.51.100.0"))


def _profile(settings: config.SimulatedDevice, host_bytes: int) -> Profile:
    profile = PROFILES[settings.profile]
    limits = profile.limits._replace(**settings.model_dump(include={"max_qp", "max_mr", "windows"}, exclude_none=True))
    if settings.max_mr_size:
        limits = limits._replace(max_mr_bytes=max(PAGE_BYTES, settings.max_mr_size.of(host_bytes)))
    if settings.max_window_size:
        profile = dataclasses.replace(
            profile, max_window_bytes=max(PAGE_BYTES, settings.max_window_size.of(host_bytes))
        )
    keeps_inline = settings.max_inline is None or profile.ignores_inline
    return dataclasses.replace(
        profile, limits=limits, max_inline=profile.max_inline if keeps_inline else settings.max_inline or 0
    )


def _checksum(settings: config.SimulatedDevice) -> int:
    """Settings outside the repr count only if they are given, so that the ids in stored books stay the same."""
    fields = type(settings).model_fields
    later = [
        f"{name}={value}" for name, value in settings if name in settings.model_fields_set and not fields[name].repr
    ]
    return zlib.crc32("".join([repr(settings), *later]).encode())


class SimulatedDevice(Device):
    simulated = True

    def __init__(
        self, settings: config.SimulatedDevice, position: int, host_bytes: int, incarnation: str = "0"
    ) -> None:
        # The same settings give the same id after a restart, so that stored connections find their device.
        device_id = f"simulated-{settings.name}-{_checksum(settings):08x}-{incarnation}"
        self._guid_number = 0x0200_5349 << 32 | zlib.crc32(settings.name.encode()) & ~0xF
        guid = IPv6Address(self._guid_number).exploded[20:]
        super().__init__(device_id, settings.name, guid, settings.profile, _profile(settings, host_bytes))
        self.settings = settings
        self.position = position
        self.cabling = Cabling(switch=settings.switch, path_mtu=settings.path_mtu, needs_grh=settings.needs_grh)
        self.numa_node = settings.numa_node
        self.memlock_bytes = settings.memlock.of(host_bytes) if settings.memlock else None
        self._memory_bytes = settings.memory.of(host_bytes) if settings.memory else None
        self._max_total_wr = settings.max_total_wr
        self._granted = functools.lru_cache(MAX_QUOTES_CACHED)(self.profile.granted)
        self.failures_left = 0
        self.failure = (errno.ENOMEM, "create_qp")
        self.max_order: int | None = None
        for port in self.healthy_ports():
            self.set_port(port)
        self.set_limits(self.profile.limits)
        if self.profile.reliable_connected:
            self.set_probed(probe(Context(self.profile), self.profile))
        else:
            self.unusable_because = f"{self.driver} has no reliable connected (RC) queue pairs"

    def healthy_ports(self) -> list[Port]:
        settings = self.settings
        link_layer = settings.link_layer or ("ethernet" if settings.gids else self.profile.link_layer)
        ports = []
        for number in range(1, settings.ports + 1):
            host_number = (self.position * settings.ports + number - 1) % 254 + 1
            link_local = IPv6Address(_LINK_LOCAL | self._guid_number + number)
            if settings.gids is not None:
                gids = [gid.entry() for gid in settings.gids]
            elif link_layer == "infiniband":
                subnet = int(settings.subnet_prefix) >> 64 << 64
                gids = [Gid(index=0, address=IPv6Address(subnet | self._guid_number + number), type="ib")]
            else:
                addresses = (link_local, IPv6Address(_DOCUMENTATION_NETWORK + host_number))
                gids = [Gid(index=index, address=address, type="roce_v2") for index, address in enumerate(addresses)]
            infiniband = link_layer == "infiniband"
            ports.append(
                Port(
                    number=number,
                    state="active",
                    link_layer=link_layer,
                    lid=host_number if infiniband else self.profile.roce_lid,
                    mtu=settings.mtu or (4096 if infiniband else 1024),
                    netdevs=_netdevs(gids),
                    gids=gids,
                    pkeys=settings.pkeys if infiniband else [],
                )
            )
        return ports

    @contextlib.contextmanager
    def left_as_it_was(self) -> Iterator[None]:
        failures_left = self.failures_left
        yield
        self.failures_left = failures_left

    def _meet_injected_failure(self) -> None:
        if self.failures_left:
            self.failures_left -= 1
            raise CallFailed(*self.failure)

    def rehearse(self, caps: Caps, price: Price, contiguous_bytes: int) -> None:
        self._meet_injected_failure()
        held, max_total_wr = self.account, self._max_total_wr
        needed_bytes = held.queue_bytes + held.unpooled_bytes + price.queue_bytes + price.unpooled_bytes
        if (
            (self.max_order is not None and contiguous_bytes > PAGE_BYTES << self.max_order)
            or (self._memory_bytes is not None and needed_bytes > self._memory_bytes)
            or (max_total_wr is not None and held.work_requests + price.work_requests > max_total_wr)
        ):
            raise CallFailed(errno.ENOMEM, "create_qp")
        try:
            self._granted(caps)
        except OSError as error:
            raise CallFailed(error.errno, "create_qp") from error

    def check_health(self, on_result: Callable[[bool], None]) -> None:
        try:
            self._meet_injected_failure()
        except CallFailed:
            on_result(False)
        else:
            on_result(True)


def _netdevs(gids: Iterable[Gid]) -> list[str]:
    return sorted({gid.netdev for gid in gids if gid.netdev})


def _stall(fault: Fault) -> Stall:
    stage = fault.stage if "stage" in fault.model_fields_set else None
    if stage not in (None, *STAGES_THAT_BLOCK):
        raise Invalid(f"stage: should be one of {', '.join(STAGES_THAT_BLOCK)}", field="stage")
    return Stall(seconds=fault.seconds if fault.kind == "slow" else None, stage=stage)


class Simulator:
    def __init__(self, pool: DevicePool, devices: Iterable[config.SimulatedDevice], host_bytes: int) -> None:
        self._pool = pool
        self._host_bytes = host_bytes
        # Removed devices stay here, so that they can be restored.
        self.devices = {each.name: SimulatedDevice(each, at, host_bytes) for at, each in enumerate(devices)}
        for device in self.devices.values():
            pool.add(device)

    def named(self, name: str) -> SimulatedDevice:
        if name not in self.devices:
            raise NotFound(f"there is no simulated device {name}")
        return self.devices[name]

    def inject(self, fault: Fault) -> None:
        device = self.named(fault.name)
        for field in FIELDS_NEEDED.get(fault.kind, ()):
            if getattr(fault, field) is None:
                raise Invalid(f"{field}: a {fault.kind} fault needs this field", field=field)
        if fault.port is not None and fault.port not in device.ports:
            raise Invalid(f"port: {device.name} has no port {fault.port}", field="port")
        if device.id not in self._pool.by_id and fault.kind not in ("remove", "restore"):
            raise Conflict(f"{device.name} is removed; restore it first")
        match fault.kind:
            case "fail_create":
                device.failures_left, device.failure = fault.count, (fault.errno, fault.stage)
            case "hang" | "slow":
                device.stall = _stall(fault)
            case "fragment":
                device.max_order = fault.max_order
            case "port_down" | "port_up":
                self._change_ports(device, fault.port, state="down" if fault.kind == "port_down" else "active")
            case "set_gids":
                gids = [gid.entry() for gid in fault.gids or ()]
                self._change_ports(device, fault.port, gids=gids, netdevs=_netdevs(gids))
            case "rename":
                self._rename(device, fault.new_name or device.name)
            case "remove":
                self._pool.remove(device)
            case "restore":
                self._restore(device)

    def _change_ports(self, device: Device, number: int | None, **changes: object) -> None:
        for port in list(device.ports.values()):
            if number in (None, port.number):
                self._pool.update_port(device, port.model_copy(update=changes))

    def _rename(self, device: SimulatedDevice, name: str) -> None:
        if self.devices.get(name, device) is not device or self._pool.named(name) not in (None, device):
            raise Conflict(f"there is a device {name} already")
        self.devices[name] = self.devices.pop(device.name)
        self._pool.rename(device, name)

    def _restore(self, device: SimulatedDevice) -> None:
        if device.id not in self._pool.by_id:
            anew = self.devices[device.name] = SimulatedDevice(
                device.settings, device.position, self._host_bytes, secrets.token_hex(4)
            )
            anew.name = device.name
            self._pool.add(anew)
            return
        device.failures_left, device.max_order, device.stall = 0, None, None
        for port in device.healthy_ports():
            self._pool.update_port(device, port)
        self._pool.observer.device_ready(device)
