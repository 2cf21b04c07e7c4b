"""Why a connection cannot be made, or breaks. The first rule that finds its evidence names the cause."""

import errno

from rdmad.diagnosis import advice
from rdmad.diagnosis.causes.cause import Cause, Evidence, Failure, declare
from rdmad.policy.gids import Route, choose_gid, is_routable
from rdmad.protocol.devices import Gid, plain
from rdmad.protocol.reasons import Reason
from rdmad.protocol.traces import QpPath, Trace
from rdmad.verbs.interface import Status

COMPLETION = "ibv_poll_cq"
# A GID that is wrong fails the first transfer. NCCL's retries take half a minute.
FIRST_TRANSFER_SECONDS = 60

_ERRNOS_OF_SILENCE = (errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH)
_ERRNOS_OF_A_GID = (errno.ENODATA, errno.EINVAL, errno.ENODEV, errno.ENXIO, errno.EADDRNOTAVAIL)
_NO_LISTENER, _BY_THE_PROGRAM = 8, 28  # Reasons of a rejection, in the IB CM.
_CHECK_THE_PEER = (
    "See whether the peer's process or port went first: add --nodes to `rdmactl doctor --job`. If not, check the "
    "cables, the switches and any firewall between the two."
)

CAUSES: list[Cause] = []


def status_of(trace: Trace) -> int | None:
    return trace.status if trace.call == COMPLETION else None


def _gid(failure: Failure) -> Gid | None:
    path, port = failure.trace.path, failure.way.port
    return next((gid for gid in port.gids if gid.index == path.gid_index), None) if path and port else None


def _is_a_try(failure: Failure) -> bool:
    """UCX tests each GID with an address handle to itself, and libraries ask rdma_cm of addresses that have no RDMA."""
    trace, gid = failure.trace, _gid(failure)
    if not trace.path:
        return False
    peer = trace.path.peer_gid and plain(trace.path.peer_gid)
    if trace.call.startswith("rdma_"):
        return not peer or peer.is_loopback or peer.is_unspecified or trace.status == _BY_THE_PROGRAM
    return trace.call == "ibv_create_ah" and bool(gid and gid.plain_address == peer)


def _setup_errno(failure: Failure) -> int | None:
    return failure.trace.errno if failure.trace.path and not _is_a_try(failure) else None


def _got_no_answer(failure: Failure) -> bool:
    is_spent = status_of(failure.trace) == Status.RETRY_EXC_ERR
    return is_spent or _setup_errno(failure) in _ERRNOS_OF_SILENCE


def _best_gid(failure: Failure) -> Gid | None:
    path, way = failure.trace.path, failure.way
    route = way.route or (Route(plain(path.peer_gid)) if path and path.peer_gid else None)
    return choose_gid(way.port.gids, route) if way.port and way.port.gids else None


@declare(
    CAUSES,
    Reason.PORT_DOWN,
    "The port went down, or no port is active and has an address.",
    "Check the link, and the subnet manager (InfiniBand) or the interface's IP address (RoCE).",
)
def _port_down(failure: Failure) -> Evidence | None:
    is_effect = _got_no_answer(failure) or _setup_errno(failure) or status_of(failure.trace) == Status.WR_FLUSH_ERR
    if not (failure.way.is_down and is_effect):
        return None
    return Evidence("The job had QPs on it." if failure.inference else "The port had gone down.")


def _why_gid_is_refused(failure: Failure) -> str | None:
    path, way, gid, error = failure.trace.path, failure.way, _gid(failure), _setup_errno(failure)
    if not (path and way.port and error in _ERRNOS_OF_A_GID):
        return None
    if path.gid_index is None:
        return "It gave no GID, and RoCE needs a GRH." if way.port.link_layer == "ethernet" else None
    if path.gid_index in way.foreign_gids:
        return f"GID index {path.gid_index} belongs to another network namespace."
    if not gid:
        return f"GID index {path.gid_index} is empty." if way.sees_all_gids or error == errno.ENODATA else None
    if gid.type == "roce_v2" and path.peer_gid and plain(path.peer_gid).version != gid.plain_address.version:
        return f"GID {advice.gid_text(gid)} is IPv{gid.plain_address.version}, and the peer's address is not."
    return None


@declare(
    CAUSES,
    "gid_unusable",
    "The GID slot is empty, of another family or namespace, or cannot reach that peer; or a GRH is missing.",
    "Give the port's interface an IP address, in the job's own network namespace.",
)
def _gid_unusable(failure: Failure) -> Evidence | None:
    gid, best, seconds = _gid(failure), _best_gid(failure), failure.way.connected_seconds
    if words := _why_gid_is_refused(failure):
        if gid and gid == best and is_routable(gid):
            fix = f"This end has its best GID. Have the peer use its own IPv{gid.plain_address.version} RoCE v2 GID."
            return Evidence(words, fix, side="peer")
        return Evidence(words, advice.gid_fix(best) if best and best != gid else None)
    is_first = bool(failure.trace.errno) or (seconds is not None and seconds < FIRST_TRANSFER_SECONDS)
    if gid and best and is_routable(best) and not is_routable(gid) and is_first and _got_no_answer(failure):
        words = f"It used GID {advice.gid_text(gid)}, which no router forwards, and the peer did not answer."
        return Evidence(words, advice.gid_fix(best), certain=False, side="either")
    return None


@declare(
    CAUSES,
    "no_route",
    "No route leads from that GID's interface to the peer.",
    "Add a route to the peer's address from that interface, or give the two ends addresses on one network.",
)
def _no_route(failure: Failure) -> Evidence | None:
    trace, way, gid, best = failure.trace, failure.way, _gid(failure), _best_gid(failure)
    if trace.call == "rdma_resolve_addr" and _setup_errno(failure) in (errno.ENODEV, errno.ENETUNREACH):
        netdev = way.route and way.route.netdev
        words = f"The route to it leaves by {netdev}, which has no RDMA device." if netdev else "No route leads to it."
        return Evidence(words, "Connect to the address that the peer has on the RDMA network.", side="either")
    if way.has_route is not False or not _got_no_answer(failure):
        return None
    words = f"No route leads there from {gid.netdev or 'its interface'}, GID {advice.gid_text(gid)}." if gid else ""
    fix = advice.device_fix(way.better_port) if way.better_port else None
    if way.route and best and best != gid and best.plain_address == way.route.source:
        fix = advice.gid_fix(best)
    return Evidence(words or "No route leads to it.", fix, certain=way.knows_all_routes, side="either")


@declare(
    CAUSES,
    "mtu_mismatch",
    "The two ends, or the path, differ in MTU.",
    "Give both ends' interfaces the same MTU, or have the program use the smaller at both.",
)
def _mtu_mismatch(failure: Failure) -> Evidence | None:
    trace, port = failure.trace, failure.way.port
    mtu, status = trace.path and trace.path.mtu, status_of(trace)
    is_too_large = bool(mtu and port and port.mtu and mtu > port.mtu)
    if port and is_too_large and (trace.errno == errno.EINVAL or status not in (None, Status.WR_FLUSH_ERR)):
        return Evidence(f"The QP's MTU is {mtu}, and the port's only {port.mtu}.", advice.mtu_fix(port.mtu))
    if status != Status.REM_INV_REQ_ERR:
        return None
    words = (
        f"The peer gives that if its QP's MTU is not {mtu or 'the same'}, but also if its receive is too small or its "
        "QP does not allow the operation."
    )
    return Evidence(words, certain=False, side="either")


@declare(
    CAUSES,
    "peer_unreachable",
    "The peer did not answer: neither the look-up of its address, nor the retries.",
    _CHECK_THE_PEER,
)
def _peer_unreachable(failure: Failure) -> Evidence | None:
    trace, gid, better_port = failure.trace, _gid(failure), failure.way.better_port
    if _setup_errno(failure) == errno.ECONNREFUSED and trace.status in (_NO_LISTENER, None):
        fix = "Start the peer first, and check the port that it listens on."
        return Evidence("Nothing listens there.", fix, side="peer")
    if not _got_no_answer(failure):
        return None
    is_look_up = trace.errno and trace.call != "rdma_connect"
    words = f"The peer did not answer{' the look-up of its address' * bool(is_look_up)}"
    words += f", from GID {advice.gid_text(gid)}." if gid else "."
    if better_port:
        return Evidence(words, advice.device_fix(better_port), side="either")
    rails = " If the rails are not joined to each other, keep to one: NCCL_CROSS_NIC=0 and PXN do that for NCCL."
    return Evidence(words, _CHECK_THE_PEER + rails * bool(is_look_up), side="either")


@declare(
    CAUSES,
    "peer_not_ready",
    "The peer had no receive posted.",
    "Have the peer post its receives sooner, or have this end set rnr_retry to 7, which waits for ever.",
)
def _peer_not_ready(failure: Failure) -> Evidence | None:
    is_it = status_of(failure.trace) == Status.RNR_RETRY_EXC_ERR
    return Evidence("The peer had no receive posted.", side="either") if is_it else None


@declare(
    CAUSES,
    "remote_access",
    "The peer refused the key or the bounds.",
    "Check that the peer's region is still registered, allows that access, and holds the whole range.",
)
def _remote_access(failure: Failure) -> Evidence | None:
    is_it = status_of(failure.trace) == Status.REM_ACCESS_ERR
    return Evidence("The peer refused the key or the bounds.", side="either") if is_it else None


@declare(
    CAUSES,
    "not_registrable",
    "The memory cannot be pinned, as a GPU's with no peer-memory module.",
    "For a GPU's memory, load nvidia-peermem, or have the program register a dma-buf. Other memory must be mapped, "
    "writable if the access says so, and no shared mapping of a file on disk.",
)
def _not_registrable(failure: Failure) -> Evidence | None:
    is_it = failure.trace.errno == errno.EFAULT and "reg" in failure.trace.call
    return Evidence("The kernel could not pin that memory.") if is_it else None


def unexplained(failure: Failure) -> Evidence | None:
    """For the cause `unknown`. A flush is only an effect, unless it is all that there is to go by."""
    trace, status = failure.trace, status_of(failure.trace)
    if _setup_errno(failure):
        reason = f"The peer's node rejected it with reason {trace.status}." if trace.status else None
        fix = "Check the attributes that the program gives, and that both ends are on one fabric and partition."
        if trace.path == QpPath():
            return Evidence("The device refused its attributes, such as the port or the partition's index.", fix)
        return Evidence(reason or "Its GID, its route and its port show nothing wrong.", fix, side="either")
    if status is None or (status == Status.WR_FLUSH_ERR and not failure.inference):
        return None
    if status == Status.LOC_PROT_ERR:
        fix = "Check that the buffer lies within a region that is still registered."
        return Evidence("The device could not reach the program's own buffer.", fix)
    fix = "Read dmesg. Under `rdmactl run`, failed completions are recorded with their status."
    return Evidence("rdmad cannot tell why.", fix if failure.inference else "Read dmesg, at both ends.", side="either")
