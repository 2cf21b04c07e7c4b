"""`doctor --expectations`: the config that describes this host as it is now."""

import glob
import json

from rdmad.diagnosis.port_history import is_the_nodes_own
from rdmad.diagnosis.snapshot import Snapshot


def as_config(node: Snapshot) -> str:
    tables = ["# The ports that work on this host now. Any other counts as uncabled."]
    for subject, device, port in node.ports():
        if port.works and is_the_nodes_own(device):
            rate = f"\nrate_gbps = {port.rate_gbps:g}" if port.rate_gbps else ""
            tables.append(f"[[doctor.port]]\nname = {json.dumps(glob.escape(subject))}{rate}")
    return "\n\n".join(tables)
