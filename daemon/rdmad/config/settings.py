"""The settings, as the config file gives them."""

import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, field_validator, model_validator

from rdmad.protocol.base import Flag, Id, Input
from rdmad.protocol.connections import Depth, ServiceLevel, TrafficClass
from rdmad.protocol.devices import DeviceName, ProfileName, SimulatedGid
from rdmad.protocol.fabrics import DEFAULT_PKEY, LARGEST_MTU, Mtu, PartitionKey
from rdmad.protocol.identity import Identity, is_within
from rdmad.protocol.severity import Severity
from rdmad.protocol.text import split_address

MAX_EXPECTED_PORTS = 1024

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(%|b|[kmgt](?:i|ib|b)?)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of the host's memory."""

    fixed_bytes: int = 0
    percent: Decimal = Decimal(0)

    def of(self, host_bytes: int) -> int:
        return self.fixed_bytes + int(host_bytes * self.percent / 100)

    @classmethod
    def parse(cls, value: object) -> "Size":
        match = _SIZE.fullmatch(str(value)) if type(value) in (int, str) else None
        if not match:
            raise ValueError('should be a number of bytes, a size such as "64MiB", or a share such as "10%"')
        number, unit = Decimal(match[1]), (match[2] or "b").lower()
        if unit == "%":
            if number > 100:
                raise ValueError("should be at most 100%")
            return cls(percent=number)
        if unit == "b" and "." in match[1]:
            raise ValueError("should be a whole number of bytes, or have a unit")
        # A bare K, M or G counts in 1024s, as it does for systemd. Only KB, MB and GB count in 1000s.
        step = 1000 if unit[1:] == "b" else 1024
        return cls(fixed_bytes=int(number * step ** "bkmgt".index(unit[0])))


def _check_address(text: str) -> str:
    split_address(text)
    return text


SizeSetting = Annotated[Size, PlainValidator(Size.parse)]
Address = Annotated[str, AfterValidator(_check_address)]
Count = Annotated[int, Field(strict=True, ge=0, lt=1 << 31)]
Seconds = Annotated[float, Field(strict=True, gt=0, le=3600)]


class Http(Input):
    listen: Address = "127.0.0.1:9474"
    token_file: Path | None = None
    metrics_listen: Address | None = None
    allowed_hosts: list[Id] = []
    public: Flag = False
    tls_certificate: Path | None = None
    tls_key: Path | None = None


class Socket(Input):
    group: Id | None = None


class Sizing(Input):
    send_wr: Depth = 64
    recv_wr: Depth = 192
    min_send_wr: Depth = 16
    min_recv_wr: Depth = 48
    queue_memory: SizeSetting = Size.parse("10%")
    traffic_class: TrafficClass = 0
    service_level: ServiceLevel = 0
    pkey: PartitionKey | None = None
    spare_qps: int = Field(4, strict=True, ge=0, le=64)


class Pool(Input):
    reserve: SizeSetting = Size.parse("64MiB")
    limit: SizeSetting = Size.parse("10%")
    huge_pages: Flag = True


class Admission(Input):
    setups_per_device: int = Field(32, strict=True, ge=1, le=65_536)
    wait_seconds: float = Field(5, strict=True, gt=0, le=8)  # Clients give up on a silent daemon after 10.
    offer_seconds: Seconds = 15
    rest_seconds: Seconds = 5


class Devices(Input):
    no_grants: list[Id] = []
    exclude: list[Id] = []

    def is_wanted(self, name: str) -> bool:
        """A device that is not wanted is never read."""
        return not any(fnmatchcase(name, pattern) for pattern in self.exclude)


class Metrics(Input):
    port_prefix: str = Field("rdmad_infiniband_", pattern=r"^[a-z][a-z0-9_]{0,62}_$")


class ExpectedPorts(Input):
    name: Id
    count: Count | None = None
    rate_gbps: float | None = Field(None, strict=True, gt=0)


class Doctor(Input):
    expect_ports: Count | None = None
    expect_rate_gbps: float | None = Field(None, strict=True, gt=0)
    ignore: list[str] = []
    port: list[ExpectedPorts] = Field([], max_length=MAX_EXPECTED_PORTS)
    severity: dict[str, Severity] = {}
    every_seconds: float = Field(30, strict=True, ge=0.1, le=600)


def _check_cgroup(path: str) -> str:
    parts = [part for part in path.removeprefix("/sys/fs/cgroup").split("/") if part]
    if not parts or {".", ".."} & set(parts) or not path.isprintable():
        raise ValueError('should be the path of a cgroup below the root, such as "/gpu.slice"')
    return "/" + "/".join(parts)


class Quota(Input):
    user: Id | Count | None = None
    cgroup: Annotated[str, AfterValidator(_check_cgroup)] | None = None
    holder: Id | None = None
    each: Literal["job"] | None = None
    connections: Count | None = None
    bytes: SizeSetting | None = None
    memlock: SizeSetting | None = None
    hca_handle: Count | None = None
    hca_object: Count | None = None

    @property
    def subject(self) -> str:
        named = self.model_dump(include={"user", "cgroup", "holder"}, exclude_none=True)
        return " of ".join(["each job"] * bool(self.each) + [f"{kind} {name}" for kind, name in named.items()])

    @property
    def has_kernel_limits(self) -> bool:
        return (self.hca_handle, self.hca_object) != (None, None)

    def covers(self, who: Identity) -> bool:
        if self.each and not who.job:
            return False
        if self.cgroup is not None:
            return any(is_within(cgroup, self.cgroup) for cgroup in who.cgroups)
        if self.user is not None:
            return who.uid is not None and str(self.user) in (str(who.uid), who.user)
        return self.holder is None or self.holder == who.http_name

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.each and self.has_kernel_limits:
            raise ValueError(
                'hca_handle and hca_object cannot go with each = "job": a job\'s cgroup is removed when it ends, and '
                "removing one whose rdma.max is set can crash the kernel later. Limit a slice instead"
            )
        if self.holder and (self.each or self.memlock):
            raise ValueError("each and memlock are only for processes, and a holder is a name over HTTP")
        named = 3 - [self.user, self.cgroup, self.holder].count(None)
        if self.each and named > 1:
            raise ValueError('should have at most one of user and cgroup beside each = "job"')
        if not self.each and named != 1:
            raise ValueError('should have exactly one of user, cgroup and holder, or each = "job"')
        if not self.cgroup and self.has_kernel_limits:
            raise ValueError("hca_handle and hca_object are only for a cgroup")
        if self.cgroup and self.has_kernel_limits and not self.cgroup.endswith(".slice"):
            raise ValueError(
                f"hca_handle and hca_object are only for a slice, and {self.cgroup} is none: it is removed when its "
                "processes end, and removing a cgroup whose rdma.max is set can crash the kernel later"
            )
        if (self.connections, self.bytes, self.memlock) == (None, None, None) and not self.has_kernel_limits:
            raise ValueError("should have at least one of connections, bytes, memlock, hca_handle and hca_object")
        return self


class Umad(Input):
    max_bytes: SizeSetting = Size.parse("32MiB")
    total_bytes: SizeSetting = Size.parse("1%")


class SimulatedDevice(Input):
    name: DeviceName
    profile: ProfileName = "mlx5"
    link_layer: Literal["infiniband", "ethernet"] | None = None
    ports: int = Field(1, strict=True, ge=1, le=8)
    numa_node: Count | None = None
    max_qp: Count | None = None
    max_mr: Count | None = None
    max_inline: int | None = Field(None, strict=True, ge=0, le=1024)
    max_total_wr: Count | None = None
    memory: SizeSetting | None = None
    memlock: SizeSetting | None = None
    windows: Flag | None = None
    foreign_mad_classes: list[Count] = []
    gids: list[SimulatedGid] | None = Field(None, max_length=256)
    # A device's id is made from the repr, and stored books name devices by it. So it takes no new field.
    max_mr_size: SizeSetting | None = Field(None, repr=False)
    max_window_size: SizeSetting | None = Field(None, repr=False)
    switch: Id = Field("default", repr=False)
    subnet_prefix: IPv6Address = Field(IPv6Address("fe80::"), repr=False)
    mtu: Mtu | None = Field(None, repr=False)
    path_mtu: Mtu = Field(LARGEST_MTU, repr=False)
    pkeys: list[Annotated[int, Field(strict=True, ge=0, le=0xFFFF)]] = Field(
        [DEFAULT_PKEY], min_length=1, max_length=128, repr=False
    )
    needs_grh: Flag = Field(False, repr=False)


DEFAULT_SIMULATED_DEVICES: tuple[tuple[str, ProfileName], ...] = (("sim0", "mlx5"), ("sim1", "mlx5"), ("sim2", "mana"))


class Simulate(Input):
    device: list[SimulatedDevice] = Field(
        default_factory=lambda: [SimulatedDevice(name=name, profile=kind) for name, kind in DEFAULT_SIMULATED_DEVICES],
        max_length=1024,
    )

    @field_validator("device")
    @classmethod
    def _distinct_names(cls, devices: list[SimulatedDevice]) -> list[SimulatedDevice]:
        for name, count in Counter(device.name for device in devices).items():
            if count > 1:
                raise ValueError(f"the name {name} is used {count} times")
        return devices


class Config(Input):
    monitor_only: Flag = False
    http: Http = Field(default_factory=Http)
    socket: Socket = Field(default_factory=Socket)
    sizing: Sizing = Field(default_factory=Sizing)
    pool: Pool = Field(default_factory=Pool)
    admission: Admission = Field(default_factory=Admission)
    devices: Devices = Field(default_factory=Devices)
    umad: Umad = Field(default_factory=Umad)
    metrics: Metrics = Field(default_factory=Metrics)
    doctor: Doctor = Field(default_factory=Doctor)
    quota: list[Quota] = Field([], max_length=4096)
    simulate: Simulate = Field(default_factory=Simulate)

    def memlock_bytes_for(self, who: Identity, host_bytes: int) -> int:
        """What a process's limit is to be raised to. 0 if no quota says."""
        quotas = [] if self.monitor_only else self.quota
        return max((each.memlock.of(host_bytes) for each in quotas if each.memlock and each.covers(who)), default=0)

    def kernel_limits(self) -> dict[str, dict[str, int]]:
        """What rdma.max is to say, by cgroup."""
        limits: dict[str, dict[str, int]] = {}
        for quota in () if self.monitor_only else self.quota:
            if quota.cgroup and quota.has_kernel_limits:
                limits.setdefault(quota.cgroup, {}).update(
                    quota.model_dump(include={"hca_handle", "hca_object"}, exclude_none=True)
                )
        return limits
