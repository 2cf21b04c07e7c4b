"""Whether the modules, the libraries and the device files that programs need are there."""

import stat
from collections import defaultdict
from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.port_history import is_the_nodes_own
from rdmad.diagnosis.rails import card_of, is_incomplete
from rdmad.diagnosis.snapshot import DeviceFile, Snapshot, Verbs
from rdmad.protocol.devices import Device
from rdmad.protocol.severity import Scope, Severity


def closed_to(whom: str, file: DeviceFile, severity: Severity, scope: Scope) -> Finding:
    text = f"Its mode is {file.mode or 0:o}, so {whom} cannot open it."
    fix = "Install rdma-core's udev rules, which give it mode 666, or pass it into the container."
    return Finding("device_permission", severity, file.path, text, fix, scope)


def missing_providers(verbs: Verbs, devices: list[Device], scope: Scope) -> Iterator[Finding]:
    if not verbs.has_libibverbs:
        text = "libibverbs.so.1 is not installed."
        yield Finding("provider_missing", "failure", "libibverbs", text, "Install rdma-core.", scope)
        return
    for device in devices:
        if (file := verbs.files.get(device.name)) and file.mode is not None and not file.has_provider:
            text = "The kernel has this device, but libibverbs does not list it."
            fix = "Install its provider: ibverbs-providers on Debian, libibverbs on RHEL."
            yield Finding("provider_missing", "failure", device.name, text, fix, scope)


def _verbs(node: Snapshot, verbs: Verbs) -> Iterator[Finding]:
    if not verbs.has_uverbs:
        text = "Programs cannot use any device without it."
        yield Finding("module_missing", "failure", "ib_uverbs", text, "modprobe ib_uverbs")
    for file in (verbs.files[each.name] for each in node.devices if each.name in verbs.files):
        if not (file.mode or 0) & (stat.S_IWGRP | stat.S_IWOTH):
            yield closed_to("ordinary users", file, "warning", "node")
    # Jobs in containers bring their own rdma-core, and a daemon that only monitors may have none.
    scope: Scope = "node" if node.status and not node.status.monitor_only else "job"
    # A device that is being removed is gone from libibverbs' list too, but the daemon could use it before.
    unusable = [device for device in node.devices if device.name in verbs.files and not device.usable]
    yield from missing_providers(verbs, unusable, scope)


def _bare_functions(node: Snapshot) -> Iterator[Finding]:
    """A lone Ethernet adapter may never have been meant for RDMA. In a RoCE bond, one function stands for its card."""
    driven, bare = defaultdict[str | None, set[str]](set), defaultdict[str | None, set[str]](set)
    for _, adapter in node.adapters():
        driven[adapter.model].update(map(card_of, adapter.pci_path[-1:]))
    for each in node.host.adapters_without_device:
        bare[each.model].update({card_of(each.address)} - driven[each.model])
    for each in node.host.adapters_without_device:
        is_needed = (each.is_infiniband and not any(map(is_the_nodes_own, node.devices))) or is_incomplete(
            len(driven[each.model]), len(driven[each.model] | bare[each.model])
        )
        is_failure = is_needed and card_of(each.address) in bare[each.model] and not node.has_expectations
        text = "This PCI adapter can do RDMA, but has no RDMA device."
        fix = "Load the adapter's RDMA module, such as mlx5_ib, and read dmesg."
        yield Finding("module_missing", "failure" if is_failure else "warning", each.address, text, fix)


def _rule(node: Snapshot) -> Iterator[Finding]:
    yield from _bare_functions(node)
    if node.host.has_exclusive_namespaces:
        text = (
            "The kernel shows each RDMA device in one network namespace only, so rdmad sees none that a pod was given."
        )
        fix = "Run an rdmad inside such a pod, or share the devices: rdma system set netns shared"
        yield Finding("netns_exclusive", "warning", "host", text, fix)
    if not node.devices:
        fix = "Load the adapter's driver, or add Soft-RoCE: rdma link add rxe0 type rxe netdev INTERFACE"
        yield Finding("no_device", "warning", "host", "There is no RDMA device, so every connection is on TCP.", fix)
    elif node.host.verbs:
        yield from _verbs(node, node.host.verbs)


IDS = ("module_missing", "netns_exclusive", "no_device", "provider_missing", "device_permission")
CHECK = Check("software", IDS, _rule)
