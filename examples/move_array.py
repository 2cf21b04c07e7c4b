"""Moves a NumPy array from one end of a connection to the other, by remote memory.

With a daemon running (`make run`), it goes over RDMA. With none, the same code goes over TCP.
"""

import asyncio
import json

import numpy as np

import rdmad


async def offer(connection: rdmad.Connection, array: np.ndarray) -> None:
    async with connection, connection.expose(array) as window:
        await connection.send(json.dumps({"shape": array.shape, "dtype": array.dtype.str}).encode())
        await connection.send(window.token)
        # The owner is not told of reads, so the window stays open until the peer says that it is done.
        await connection.recv()


async def fetch(connection: rdmad.Connection) -> np.ndarray:
    async with connection:
        array = np.empty(**json.loads(await connection.recv()))
        size_bytes = await connection.read_into(await connection.recv(), array)
        print(f"Read {size_bytes} bytes over {connection.transport}. {connection.grant.detail}")
        await connection.send(b"done")
    return array


async def main() -> None:
    original = np.random.default_rng().random((512, 512), dtype=np.float32)
    # Both ends are in this process to keep the example in one file. They could be on two hosts.
    async with await rdmad.listen("127.0.0.1", 0) as listener:
        reader = await rdmad.connect("127.0.0.1", listener.port)
        owner = await listener.accept()
    _, copy = await asyncio.gather(offer(owner, original), fetch(reader))
    if not np.array_equal(copy, original):
        raise SystemExit("The arrays differ.")
    print("The arrays match.")


if __name__ == "__main__":
    asyncio.run(main())
