"""Whether adapters can reach the GPUs' memory, through a peer-memory module or through dma-buf."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.verbs.profiles import profile_of

_FIXES = {
    "nvidia": "Run modprobe nvidia-peermem, or install NVIDIA's open kernel modules on Linux 5.12 or later.",
    "amd": "Install ROCm's amdgpu driver with the adapter's OFED, or run Linux 5.12 or later.",
}


def _rule(node: Snapshot) -> Iterator[Finding]:
    profiles = [profile_of(device.driver) for device in node.devices if device.name in node.host.adapters]
    if all(profile.is_software for profile in profiles):
        return
    takes_dma_buf = any(profile.takes_dma_buf for profile in profiles)
    for gpu in node.host.gpus:
        if not (gpu.has_peer_memory_module or (gpu.exports_dma_buf and takes_dma_buf)):
            text = "Its GPUs have neither a peer-memory module nor dma-buf, so their data takes a copy."
            yield Finding("peer_memory_missing", "warning", "host", text, _FIXES[gpu.vendor])


CHECK = Check("GPU memory", ("peer_memory_missing",), _rule)
