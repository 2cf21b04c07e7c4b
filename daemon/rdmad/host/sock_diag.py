"""Who owns the other end of a TCP connection that was made from this host."""

import socket
import struct
from ipaddress import ip_address

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
TCP_LISTEN = 10

_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBBxI2s2s16s16sIII")  # inet_diag_req_v2
_ANSWER = struct.Struct("=xB2x48x12xII")  # Of inet_diag_msg: the state, the uid and the inode.

Address = tuple[str, int]


def owner_uid(theirs: Address, ours: Address) -> int | None:
    """None if no process here has that socket open. The kernel answers within the call, from a hash table."""
    source, destination = (ip_address(host.partition("%")[0]) for host, _ in (theirs, ours))
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    ports = theirs[1].to_bytes(2), ours[1].to_bytes(2)
    request = _REQUEST.pack(
        family, socket.IPPROTO_TCP, 0, _ANY, *ports, source.packed, destination.packed, 0, _ANY, _ANY
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0) + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # Failing a connection, it gives a listener on that port. A closed socket has no inode, and reads as root's.
    return uid if inode and state != TCP_LISTEN else None
