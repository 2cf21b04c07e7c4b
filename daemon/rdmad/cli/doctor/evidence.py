"""A snapshot of the node, taken with no daemon."""

import asyncio
import time
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from rdmad.config.settings import Config
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.host import sysfs
from rdmad.monitor.host_readers import LIVE, Roots
from rdmad.monitor.port_record import read_copy
from rdmad.protocol.devices import Device
from rdmad.runtime.locations import daemon_sockets


def roots_of(captured: Path | None) -> Roots:
    return Roots(captured) if captured else LIVE


def _without_daemon(config: Config, captured: Path | None, devices: list[Device]) -> Snapshot:
    """What a daemon has seen earlier in this boot is beside its socket."""
    node = Snapshot(time.time(), config.doctor, devices)
    node.past = read_copy(Path(daemon_sockets()[0]).parent, roots_of(captured).sys)
    node.past.keep_only(config.devices.is_wanted)
    node.past.observe(devices, node.now)
    return node


async def from_host(config: Config, captured: Path | None) -> Snapshot:
    """Through a service of our own that only looks."""
    from rdmad.api.service import Service  # Half of the daemon, which `health` has no time to load.

    service = Service(
        config.model_copy(update={"monitor_only": True}), simulate=False, captured_sysfs=captured, runs_checks=False
    )
    await service.run_until(service.ready)
    if service.scanner and service.scanner.failure:
        raise OSError(f"cannot list the RDMA devices: {service.scanner.failure}")
    await service.monitor.census.refresh(however_fresh=True)
    seen = service.health.snapshot(with_jobs=True)
    node = _without_daemon(config, captured, seen.devices)
    node.holders = seen.holders
    return node


def _glance_at(folder: Path) -> Device:
    identity = sysfs.read_identity(folder)
    unknown: dict[str, Any] = {"index": None, "simulated": False, "max_qp": 0, "max_mr": 0, "qps": 0, "mrs": 0}
    return Device.model_construct(name=folder.name, ports=sysfs.read_ports(folder), **identity._asdict(), **unknown)


async def from_sysfs(config: Config, captured: Path | None, threads: Executor, seconds: float) -> Snapshot:
    """Raises TimeoutError, naming a device that takes longer."""
    root, loop = captured or sysfs.LIVE_ROOT, asyncio.get_running_loop()
    looks = {
        name: loop.run_in_executor(threads, _glance_at, sysfs.device_folder(root, name))
        for name in sysfs.device_names(root, config.devices.is_wanted)
    }
    await asyncio.wait(looks.values(), timeout=seconds) if looks else None
    for name in (name for name, look in looks.items() if not look.done()):
        raise TimeoutError(f"{name} did not answer within {seconds:g} s")
    return _without_daemon(config, captured, [look.result() for look in looks.values()])
