"""Mooncake writes to a peer's buffer and reads it back. Usage: ADDRESS [ROUNDS PEER BUFFER]

Without a peer it is one: it prints the last two arguments, and waits for its input to end.
"""

import ctypes
import os
import sys

from mooncake.engine import TransferEngine

SIZE_BYTES = 512 << 10

address, *rest = sys.argv[1:]
engine = TransferEngine()
assert engine.initialize(address, "P2PHANDSHAKE", "rdma", "rxe0") == 0
memory = ctypes.create_string_buffer(SIZE_BYTES)
buffer = ctypes.addressof(memory)
assert engine.register_memory(buffer, SIZE_BYTES) == 0
if not rest:
    print(f"{address}:{engine.get_rpc_port()} {buffer}", flush=True)
    sys.stdin.read()
    sys.exit()
rounds, peer, theirs = int(rest[0]), rest[1], int(rest[2])
for _ in range(rounds):
    memory.raw = data = os.urandom(SIZE_BYTES)
    assert engine.transfer_sync_write(peer, buffer, theirs, SIZE_BYTES) == 0
    memory.raw = bytes(SIZE_BYTES)
    assert engine.transfer_sync_read(peer, buffer, theirs, SIZE_BYTES) == 0
    assert memory.raw == data
    print("checked", flush=True)
