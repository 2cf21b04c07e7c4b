"""What a holder knows, and the daemon cannot, of the way to a peer."""

from ipaddress import IPv6Address

from pydantic import Field, field_validator

from rdmad.protocol.base import ById, Flag, Id, Input, Output
from rdmad.protocol.connections import Confirmation, Grant, HolderName, LeaseSeconds, PeerAddress, Request
from rdmad.protocol.devices import MAX_PORT_NUMBER, Gid, GidType
from rdmad.protocol.fabrics import MAX_FABRICS_AVOIDED, FabricName, Mtu

MAX_HOLDER_GIDS = 256
# What is opened together takes the event loop for one stretch.
MAX_OPENED_TOGETHER = 64
MAX_WRS_OPENED_TOGETHER = 65_536


class HolderGid(Input):
    """A GID that a holder may use on a port."""

    device: Id
    port: int = Field(strict=True, ge=1, le=MAX_PORT_NUMBER)
    index: int = Field(strict=True, ge=0, le=255)
    address: IPv6Address
    type: GidType
    netdev: Id | None = None

    def entry(self) -> Gid:
        return Gid(index=self.index, address=self.address, type=self.type, netdev=self.netdev)


class Reach(Input):
    """Guides the choice of port."""

    fabric: FabricName | None = Field(None, description="A fabric that the peer is on. Its ports come first.")
    avoid_fabrics: list[FabricName] = Field([], max_length=MAX_FABRICS_AVOIDED, description="Their ports come last.")
    peer_port: PeerAddress | None = Field(None, description="The GID of the port that the peer has chosen.")
    gids: list[HolderGid] | None = Field(
        None, max_length=MAX_HOLDER_GIDS, description="From another network namespace: the only ports and GIDs to give."
    )
    source: PeerAddress | None = Field(None, description="With `gids`: the source address of its route to the peer.")


class Opening(Request):
    reach: Reach | None = None


class Openings(Input):
    """Several connections of one kind, such as all the QPs to one peer."""

    count: int = Field(strict=True, ge=1, le=MAX_OPENED_TOGETHER)
    request: Opening = Opening()

    @field_validator("request", mode="before")
    @classmethod
    def _null_is_absent(cls, request: object) -> object:
        """As it is for the same fields in `Open`."""
        return {k: v for k, v in request.items() if v is not None} if isinstance(request, dict) else request

    @field_validator("request")
    @classmethod
    def _needs_no_slot(cls, request: Opening) -> Opening:
        if request.will_confirm:
            raise ValueError("will_confirm is for one connection at a time, since each offer holds a setup slot")
        return request


class LeasedRequest(Opening):
    """A request over HTTP, where the holder is a name and the connection lapses unless it is renewed."""

    holder: HolderName = Field("http", description="Who holds the connection.")
    ttl_seconds: LeaseSeconds = Field(300, description="The length of the lease.")


class Retrial(ById):
    """Asks for RDMA again."""

    peer: PeerAddress | None = Field(None, description="Replaces the request's peer for placement.")
    avoid: list[Id] = Field([], max_length=16, description="Ports to try last, each as `device/port`.")
    reach: Reach | None = None


class Grants(Output):
    items: list[Grant]


class SpareQpTaking(Confirmation):
    """The spare QP exists with these real caps, and is wanted for this peer."""

    peer: PeerAddress | None = None
    reach: Reach | None = None


class PathReport(Input):
    """How a pair of ports has fared."""

    peer: PeerAddress = Field(description="As in the request.")
    device_id: Id
    port: int = Field(strict=True, ge=1, le=MAX_PORT_NUMBER)
    peer_port: PeerAddress | None = Field(None, description="The GID of the peer's port, if it is known.")
    works: Flag
    mtu: Mtu | None = Field(None, description="If it works only below the ports' own MTU.")
