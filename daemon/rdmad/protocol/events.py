"""What the daemon tells those who listen."""

from pydantic import Field

from rdmad.protocol.base import Output
from rdmad.protocol.devices import Stall


class Event(Output):
    kind: str = Field(
        description="subscribed, device_added, device_removed, device_renamed, device_resting, device_ready, "
        "port_up, port_down, gids_changed, fallback, offer_lapsed, lease_expired, mads_dropped, "
        "holder_exited, slabs_released, spare_qps_revoked, fault_injected, refusal, incident, memlock_wanted or "
        "config_reloaded."
    )
    device: str | None = None
    device_id: str | None = None
    port: int | None = None
    holder: str | None = None
    connection: str | None = None
    client: str | None = Field(None, description="The id that the connection's client attached with.")
    connections: int | None = Field(None, description="How many connections it touched.")
    reason: str | None = None
    detail: str | None = None
    fix: str | None = None
    job: str | None = None
    command: str | None = None
    uid: int | None = None
    pid: int | None = None
    slabs: list[str] | None = None
    fault: str | None = Field(None, description="The id that a fault was given.")
    stall: Stall | None = None
    features: list[str] | None = Field(None, description="With `subscribed`: `fabrics` and `spare_qps`.")
    network_namespace: int | None = Field(None, description="With `subscribed`: the inode of the daemon's.")
