"""The protocol between two peers. Bytes and events go in, bytes and actions come out. It has no I/O and no clock."""
