"""Chooses the devices, runs every check on each, and gathers what a bug report needs."""

import asyncio
import contextlib
import platform
import re
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

from rdmad.cli.common import Row, call, list_all
from rdmad.cli.selftest import device as on_device
from rdmad.cli.selftest import traffic
from rdmad.cli.selftest.checks import Failed, Outcome
from rdmad.cli.selftest.loopback import Address
from rdmad.client.rdma.adapter import Adapter
from rdmad.host import sysfs
from rdmad.protocol.devices import Device
from rdmad.protocol.errors import Error
from rdmad.runtime.daemon_socket import NoDaemon
from rdmad.server import private
from rdmad.verbs.interface import Context

CHECK_SECONDS = 90
_ADDRESS = r"\b\d+(?:\.\d+){3}\b|(?<=')[0-9a-f]*:[0-9a-f:]+(?=')"  # As asyncio's errors quote them.
_DEVICE_CHECKS = (on_device.limits, on_device.rounding, on_device.inline, on_device.windows)


async def _outcome(name: str, check: Awaitable[Outcome]) -> Row:
    try:
        outcome = await asyncio.wait_for(check, CHECK_SECONDS)
    except (Failed, Error, OSError, EOFError) as error:
        outcome = Outcome("failure", str(error) or f"it did not end within {CHECK_SECONDS} s")
    return {"check": name, **outcome._asdict()}


def _facts(device: Device) -> Row:
    """Nothing here names the host or its addresses."""
    folder = sysfs.device_folder(sysfs.LIVE_ROOT, device.name)
    files = {"firmware": "fw_ver", "board": "board_id", "pci_vendor": "device/vendor", "pci_device": "device/device"}
    ports = [port.model_dump(include={"number", "state", "link_layer", "rate_gbps", "mtu"}) for port in device.ports]
    facts = {key: None if device.simulated else sysfs.read(folder / name) or None for key, name in files.items()}
    return {"name": device.name, "driver": device.driver, "simulated": device.simulated, **facts, "ports": ports}


async def _examine(device: Device, pkey: int | None, peer: tuple[str, int] | None) -> Row:
    adapter = Adapter(device)

    def job(check: Callable[[Context, Device, Address | None], Outcome]) -> Outcome:
        return check(adapter.context(), device, Address.of(device))

    with contextlib.closing(adapter):
        checks = [
            await _outcome(check.__name__, asyncio.wrap_future(adapter.setups.submit(partial(job, check))))
            for check in _DEVICE_CHECKS
        ]
    checks += [await _outcome("rdma", traffic.rdma(device, pkey)), await _outcome("run", traffic.under_run(device))]
    if peer:
        checks.append(remote := await _outcome("remote", traffic.remote(device, pkey, *peer)))
        remote["detail"] = re.sub(rf"{_ADDRESS}|(?<![\w.]){re.escape(peer[0])}(?!\w)", "HOST", remote["detail"])
    return _facts(device) | {"checks": checks}


def _chosen(devices: list[Device], name: str | None) -> list[Device]:
    """One of each driver, since its like would say the same."""
    wanted = [device for device in devices if name in (None, device.name)]
    if not wanted:
        raise Error(f"there is no device {name}" if name else "the host has no RDMA device")
    by_driver: dict[str, Device] = {}
    for device in sorted(wanted, key=lambda each: Address.of(each) is None):
        if device.usable:
            by_driver.setdefault(device.driver, device)
    if not by_driver:
        raise Error(f"{wanted[0].name} gets no grants: {wanted[0].unusable_because}")
    return list(by_driver.values())


async def _devices(stack: contextlib.ExitStack) -> list[Device]:
    try:
        needs_own = (await call("GetStatus"))["status"]["monitor_only"]
    except NoDaemon:
        needs_own = True
    if needs_own:
        started = await asyncio.to_thread(private.start, stack, "pool.reserve = 0", simulate=False)
        stack.enter_context(traffic.daemon_at(started.socket))
    found = await list_all("ListDevices")
    return [Device.model_validate(each) for each in found["items"]]


async def run_all(stack: contextlib.ExitStack, name: str | None, pkey: int | None, peer: tuple[str, int] | None) -> Row:
    """A daemon of its own, if it needs one, lasts as long as the stack."""
    devices = [await _examine(device, pkey, peer) for device in _chosen(await _devices(stack), name)]
    remotes = [check for device in devices for check in device["checks"] if check["check"] == "remote"]
    if remotes and all(check["result"] == "skipped" for check in remotes):
        remotes[0]["result"] = "failure"  # Not every device need reach the other host, but one must.
    checks = [await _outcome("tcp", traffic.tcp())]
    results = {check["result"] for each in (*devices, {"checks": checks}) for check in each["checks"]}
    loaded = re.search(r"libibverbs\.so\.([0-9.]+)", Path("/proc/self/maps").read_text(errors="replace"))
    return {
        "result": next((each for each in ("failure", "differs") if each in results), "ok"),
        "rdmad": version("rdmad"),
        "kernel": platform.release(),
        "machine": platform.machine(),
        "libibverbs": loaded and loaded[1],
        "checks": checks,
        "devices": devices,
    }
