"""Whether RoCE ports have addresses that programs can use."""

from collections import Counter
from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.policy.gids import choose_gid, is_routable


def _differing_indexes(node: Snapshot) -> Iterator[Finding]:
    """NCCL and UCX are often given one index for all ports."""
    indexes = {
        subject: {gid.index for gid in port.gids if is_routable(gid) and gid.plain_address.version == 4}
        for subject, device, port in node.ports()
        if port.state == "active" and not device.virtual_function
    }
    votes = Counter(index for found in indexes.values() for index in sorted(found))
    for usual, _ in votes.most_common(1):
        for subject, found in indexes.items():
            if found and usual not in found:
                text = f"Its RoCE v2 GID is at index {min(found)}, and that of other ports at {usual}."
                fix = "Stop setting NCCL_IB_GID_INDEX. Or stop the jobs, and give the port its addresses anew."
                yield Finding("gid_index_differs", "warning", subject, text, fix)


def _rule(node: Snapshot) -> Iterator[Finding]:
    any_works = any(port.works for _, _, port in node.ports())
    for subject, device, port in node.ports():
        if port.state != "active" or port.link_layer != "ethernet":
            continue
        fix = f"Give {port.netdevs[0] if port.netdevs else 'its interface'} an IP address."
        # A virtual function's addresses may be in a pod.
        if not port.works and not device.virtual_function:
            text = "The port is active, but its GID table is empty, so no RoCE connection can use it."
            yield Finding("gid_missing", "warning" if any_works else "failure", subject, text, fix)
        elif port.gids and not any(map(is_routable, port.gids)):
            best = choose_gid(port.gids, None)
            text = f"Its best GID is index {best.index} ({best.plain_address}, {best.type}), which no router forwards."
            yield Finding("gid_not_routable", "warning", subject, text, fix)
    yield from _differing_indexes(node)


CHECK = Check("GIDs", ("gid_missing", "gid_not_routable", "gid_index_differs"), _rule, rank=4)
