"""Remote memory: windows on our buffers, and reads and writes of the peer's."""
