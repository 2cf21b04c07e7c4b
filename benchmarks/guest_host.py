"""The device that tools/rdma-vm provides."""

DEVICE = "rxe0"
ADDRESS = "192.0.2.1"
PORT = 1
GID_INDEX = 1
