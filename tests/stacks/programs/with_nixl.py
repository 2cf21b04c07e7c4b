"""Two NIXL agents write a buffer from one to the other, and check it."""

import os

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config

SIZE_BYTES = 256 << 10

near, far = (nixl_agent(name, nixl_agent_config(False, backends=["UCX"])) for name in ("near", "far"))
source, target = np.frombuffer(bytearray(os.urandom(SIZE_BYTES)), np.uint8), np.zeros(SIZE_BYTES, np.uint8)
near.register_memory([(source.ctypes.data, SIZE_BYTES, 0, "")], "DRAM")
far.register_memory([(target.ctypes.data, SIZE_BYTES, 0, "")], "DRAM")
name = near.add_remote_agent(far.get_agent_metadata())
ends = (near.get_xfer_descs([(each.ctypes.data, SIZE_BYTES, 0)], "DRAM") for each in (source, target))
transfer = near.initialize_xfer("WRITE", *ends, name, b"done")
assert near.transfer(transfer) != "ERR"
while not far.check_remote_xfer_done("near", b"done"):
    assert near.check_xfer_state(transfer) != "ERR"
assert (source == target).all()
print("checked")
