"""What the checks are given: from the daemon if there is one, or else from the host itself."""

import asyncio
import time
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from rdmad.cli.common import call, list_all
from rdmad.host import sysfs
from rdmad.monitor import port_file
from rdmad.monitor.checks.node import LIVE, Node, Roots
from rdmad.policy.config import Config
from rdmad.policy.findings import RECENT_SECONDS, is_recent
from rdmad.protocol.devices import Device
from rdmad.protocol.jobs import RefusedCall
from rdmad.protocol.usage import Holder, Status
from rdmad.runtime.locations import daemon_sockets


async def refusals(**filters: Any) -> list[RefusedCall]:
    return [RefusedCall.model_validate(each) for each in (await list_all("ListRefusals", **filters))["items"]]


async def from_daemon(config: Config, *, with_jobs: bool) -> Node:
    status = Status.model_validate((await call("GetStatus"))["status"])
    devices = [Device.model_validate(each) for each in (await list_all("ListDevices"))["items"]]
    node = Node(time.time(), config.doctor, Roots() if status.simulated else LIVE, devices, status)
    if with_jobs:
        pages = [await list_all("ListHolders", state=state) for state in ("live", "exited")]
        node.holders = [Holder.model_validate(each) for page in pages for each in page["items"]]
        since = await refusals(since=node.now - RECENT_SECONDS)
        node.refusals = [each for each in since if is_recent(each.time, time.time())]
    return node


def _without_daemon(config: Config, captured: Path | None, devices: list[Device]) -> Node:
    """What a daemon has seen earlier in this boot is beside its socket."""
    node = Node(time.time(), config.doctor, Roots(captured) if captured else LIVE, devices)
    node.past = port_file.load(Path(daemon_sockets()[0]).parent, node.roots.sys)
    node.past.keep_only(config.devices.is_wanted)
    node.past.observe(devices, node.now)
    return node


async def from_host(config: Config, captured: Path | None) -> Node:
    """Through a service of our own that only looks."""
    from rdmad.api import holder_views, views  # Half of the daemon, which `health` has no time to load.
    from rdmad.api.service import Service

    service = Service(
        config.model_copy(update={"monitor_only": True}), simulate=False, captured_sysfs=captured, runs_checks=False
    )
    await service.run_until(service.ready)
    if service.scanner and service.scanner.failure:
        raise OSError(f"cannot list the RDMA devices: {service.scanner.failure}")
    census = service.monitor.census
    await census.refresh(however_fresh=True)
    node = _without_daemon(
        config, captured, [views.device(service.broker, each) for each in service.books.devices.values()]
    )
    node.holders = [holder_views.holder(entry) for entry in census.entries()]
    return node


def _glance_at(folder: Path) -> Device:
    identity = sysfs.read_identity(folder)
    unknown: dict[str, Any] = {"index": None, "simulated": False, "max_qp": 0, "max_mr": 0, "qps": 0, "mrs": 0}
    return Device.model_construct(name=folder.name, ports=sysfs.read_ports(folder), **identity._asdict(), **unknown)


async def from_sysfs(config: Config, captured: Path | None, threads: Executor, seconds: float) -> Node:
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
