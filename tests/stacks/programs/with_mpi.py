"""Two ranks exchange messages of three sizes, and check them. Usage: ROUNDS"""

import os
import random
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
other = 1 - world.rank
for seed in range(0, 2 * int(sys.argv[1]), 2):
    for size_bytes in (8, 5000, 200_000):
        got = bytearray(size_bytes)
        world.Sendrecv(random.Random(seed + world.rank).randbytes(size_bytes), other, recvbuf=got, source=other)
        assert got == random.Random(seed + other).randbytes(size_bytes)
    os.write(1, f"checked by {os.getpid()}\n".encode())
