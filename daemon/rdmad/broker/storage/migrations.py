"""From each format of the books to the next."""

import json
from typing import Any

SCRIPTS = {
    1: "ALTER TABLE connections ADD COLUMN client TEXT;",
    2: "UPDATE connections SET json = CAST(substr(json, 1, length(json) - 1) || ',[null,null,false]]' AS BLOB);",
    3: "UPDATE connections SET json = with_named_fields(json);",
}


def _named(names: str, values: list[Any]) -> dict[str, Any]:
    return dict(zip(names.split(), values, strict=True))


def with_named_fields(text: bytes) -> bytes:
    """Up to format 3, a row was an array."""
    names = "id stored_at holder wants peer lease state placement blocks blocks_rung steps cause flags more"
    row = _named(names, json.loads(text))
    (pkey, mtu, has_own_gid), (device, rung, floor, *rest) = row.pop("more"), row["wants"]
    row |= _named("lease_seconds lease_end", row.pop("lease") or [None, None])
    row |= _named("on_tcp was_active keeps_blocks", row.pop("flags"))
    row["holder"] = _named("name pid uid started", row["holder"])
    row["wants"] = _named(
        "device send_wr recv_wr min_send_wr min_recv_wr inline min_inline pooled block_size send_sge recv_sge "
        "traffic_class service_level fallback will_confirm pkey",
        [device, *rung, *floor, *rest, pkey],
    )
    row["blocks"] = [_named("slab first count registered_on", each) for each in row["blocks"]]
    if row["placement"]:
        device_id, port, gid, *rest = row["placement"]
        row["placement"] = _named(
            "device_id port gid_index gid gid_type netdev other_ports rung inline queue_bytes lowered_mtu "
            "gid_is_the_holders",
            [device_id, port, *gid, *rest, mtu, has_own_gid],
        )
    return json.dumps(row).encode()
