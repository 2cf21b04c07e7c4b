"""MTUs that cost throughput: of a port, and of the way to a peer."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check, some_of
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot

FULL_MTU = 4096
FAST_GBPS = 25


def _of_ports(node: Snapshot) -> Iterator[Finding]:
    active = {subject: port for subject, _, port in node.ports() if port.works and port.mtu}
    largest = {port.link_layer: port.mtu or 0 for port in sorted(active.values(), key=lambda each: each.mtu or 0)}
    for subject, port in active.items():
        netdev, mtu = port.netdevs[0] if port.netdevs else "its interface", port.mtu or 0
        if mtu < largest[port.link_layer]:
            text = f"Its RDMA MTU is {mtu}, and other ports here have {largest[port.link_layer]}."
            fix = f"Give {netdev} and its switch port the same MTU as the others."
            yield Finding("mtu_mismatch", "warning", subject, text, fix)
        elif mtu < FULL_MTU and (port.rate_gbps or 0) >= FAST_GBPS:
            text = f"Its RDMA MTU is {mtu}, where {FULL_MTU} would give more throughput."
            fix = f"Set an MTU of 4200 or more on {netdev} and across the fabric."
            yield Finding("mtu_small", "warning", subject, text, fix)


def _rule(node: Snapshot) -> Iterator[Finding]:
    yield from _of_ports(node)
    narrow: dict[str, dict[str, None]] = {}
    for path in node.status.narrow_paths if node.status else ():
        narrow.setdefault(f"{path.device}/{path.port}", {})[f"{path.mtu} to {path.peer}"] = None
    for subject, ways in narrow.items():
        text = (
            f"Full packets are lost on the way, so connections have lowered their MTU: {some_of(ways)}. "
            "Programs that do not use rdmad's library cannot, and fail with retries exceeded."
        )
        fix = "Give every switch and router on the way the hosts' own MTU. Then: systemctl reload rdmad"
        yield Finding("path_mtu", "warning", subject, text, fix, "job")  # It is a holder's word.


CHECK = Check("MTUs", ("mtu_mismatch", "mtu_small", "path_mtu"), _rule)
