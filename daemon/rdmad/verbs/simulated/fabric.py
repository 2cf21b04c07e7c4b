"""Where a simulated port is plugged in, and so which packets get from one port to another."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from rdmad.protocol.devices import Cabling, Port
from rdmad.protocol.fabrics import DEFAULT_PKEY, ETHERNET, LARGEST_MTU, share_partition


class Plug(NamedTuple):
    """One QP's place on the fabric. The default is on every network."""

    network: str | None = None
    path_mtu: int = LARGEST_MTU
    pkey: int = DEFAULT_PKEY
    needs_grh: bool = False
    sends_grh: bool = True

    def packed(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def unpack(cls, packed: bytearray) -> "Plug":
        return cls(*json.loads(packed))

    def hears(self, sender: "Plug") -> bool:
        if not (self.network and sender.network):
            return True
        is_addressed = sender.sends_grh or not self.needs_grh
        return self.network == sender.network and share_partition(self.pkey, sender.pkey) and is_addressed


class Fabric(NamedTuple):
    """One device's ports. With no cabling, they reach every port."""

    cabling: Cabling | None = None
    ports: Sequence[Port] = ()

    def plug(self, number: int, pkey_index: int = 0) -> Plug:
        port = next((each for each in self.ports if each.number == number), None)
        if not (port and self.cabling):
            return Plug()
        return Plug(
            network=f"{self.cabling.switch} {port.link_layer}",
            path_mtu=self.cabling.path_mtu,
            pkey=port.pkeys[pkey_index] if port.pkeys else DEFAULT_PKEY,
            needs_grh=self.cabling.needs_grh or port.fabric == ETHERNET,
        )
