"""What like boards say of each other, where no config says which ports are rails."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rdmad.diagnosis.port_history import is_the_nodes_own
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.devices import Device, Port

MIN_LIKE_CARDS = 4


class Place(NamedTuple):
    subject: str
    device: Device
    port: Port
    card: str


def card_of(pci_address: str) -> str:
    return pci_address.partition(".")[0]


def is_a_whole_set(count: int) -> bool:
    """Nodes are built with 2, 4, 8 or 16 rails. Beside those, a card may be spare, or serve something else."""
    return count >= 2 and count.bit_count() == 1


def is_incomplete(working: int, of_cards: int) -> bool:
    return of_cards >= MIN_LIKE_CARDS and working < of_cards and not is_a_whole_set(working)


def like_ports(node: Snapshot) -> Iterator[list[Place]]:
    """The ports that are in the same place on boards of one kind. So second ports are compared only with each other."""
    groups: dict[tuple[object, ...], list[Place]] = defaultdict(list)
    for device, adapter in node.adapters():
        card, _, function = (adapter.pci_path[-1] if adapter.pci_path else device.name).partition(".")
        for port in device.ports if is_the_nodes_own(device) else ():
            kind = adapter.board or device.driver, function, port.number, port.link_layer
            groups[kind].append(Place(f"{device.name}/{port.number}", device, port, card))
    return iter(groups.values())
