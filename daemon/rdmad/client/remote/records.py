"""The stream's records for remote memory."""

import struct

TOKEN_BYTES = 16
MAX_WINDOWS = 65_536
MAX_REQUESTS_IN_FLIGHT = 8
MAX_REQUEST_PIECES = 4096
MAX_REQUEST_DATA_BYTES = 256 << 10

# token, length, writable, epoch of the key (0 if there is none), address, rkey
WINDOW = struct.Struct(f"<{TOKEN_BYTES}sQ?QQI")
# token, number of pieces; then the pieces, and for a write their data. Results come in the order of the requests.
REQUEST = struct.Struct(f"<{TOKEN_BYTES}sI")
PIECE = struct.Struct("<QI")  # offset, length
MAX_REQUEST_BYTES = REQUEST.size + MAX_REQUEST_PIECES * PIECE.size + MAX_REQUEST_DATA_BYTES

# The first byte of a result. A read's data follows.
DONE, NO_SUCH_WINDOW, OUT_OF_RANGE, READ_ONLY = b"\0", b"\1", b"\2", b"\3"
