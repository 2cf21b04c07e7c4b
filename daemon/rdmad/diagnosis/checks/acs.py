"""Access control services on the bridges between an adapter and a GPU, which undo GPUDirect."""

from collections.abc import Iterator

from rdmad.diagnosis.check import CannotCheck, Check, some_of
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot


def _between(adapter: list[str], gpu: list[str]) -> list[str]:
    """Empty unless they are behind one switch. Else their traffic crosses the CPU in any case."""
    shared = [address for address in adapter[:-1] if address in gpu]
    return [shared[-1], *adapter[len(shared) : -1], *gpu[len(shared) : -1]] if len(shared) > 1 else []


def _rule(node: Snapshot) -> Iterator[Finding]:
    if node.host.has_data_direct:
        raise CannotCheck("Data Direct needs some of its bits on; rdma-core's `rdma_topo check` knows which")
    on_the_way = {
        device.name: {bridge for gpu in node.host.gpus for bridge in _between(adapter.pci_path, gpu.pci_path)}
        for device, adapter in node.adapters()
    }
    if not any(on_the_way.values()):
        return
    redirecting = node.hardware.redirecting_bridges if node.hardware else None
    if redirecting is None and (redirecting := node.host.redirecting_bridges) is None:
        raise CannotCheck("only root can read the bridges' settings, and rdmad-root has not")
    for name, bridges in on_the_way.items():
        if found := sorted(bridges.intersection(redirecting)):
            text = (
                f"Traffic between it and a GPU goes round by the CPU, since ACS is on at {some_of(found)}. "
                "That is slow, and jobs that use GPUDirect can die of a local protection error."
            )
            each = " ".join(f"-s {bridge} ECAP_ACS+0x6.w=0000" for bridge in found)
            fix = f"Unless VMs need it, turn ACS off in the BIOS, or: setpci {each}"
            yield Finding("acs_enabled", "warning", name, text, fix)


CHECK = Check("ACS", ("acs_enabled",), _rule)
