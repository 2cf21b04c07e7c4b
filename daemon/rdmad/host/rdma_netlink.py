"""RDMA netlink, which pyroute2 has no module for. The kernel answers under its own locks, so this runs in a thread."""

import asyncio
import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST, nla, nlmsg
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.marshal import Marshal
from pyroute2.netlink.nlsocket import AsyncNetlinkSocket

from rdmad.host import process

NETLINK_RDMA = 20
ANSWER_SECONDS = 30

_NLDEV = 5 << 10
GET, RES_GET, GET_CHARDEV = _NLDEV + 1, _NLDEV + 9, _NLDEV + 15
# The command that lists each kind of object, and the numbers of its table and its entries
_KINDS = {"qp": (10, 19, 20), "cq": (12, 35, 36), "mr": (13, 40, 41), "pd": (14, 46, 47), "ctx": (22, 86, 87)}
_RC, _READY_TO_RECEIVE, _ERROR = 2, 2, 6

# enum rdma_driver_id, in order
DRIVERS = (
    *("unknown", "mlx5", "mlx4", "cxgb3", "cxgb4", "mthca", "bnxt_re", "ocrdma", "nes", "irdma", "pvrdma"),
    *("qedr", "hns", "usnic", "rxe", "hfi1", "qib", "efa", "siw", "erdma", "mana", "ionic"),
)


class _Message(nlmsg):  # type: ignore[misc]
    nla_map = (
        (1, "DEV_INDEX", "uint32"),
        (2, "DEV_NAME", "asciiz"),
        (15, "RES_SUMMARY", "summary"),
        (67, "DEV_PROTOCOL", "asciiz"),
        (69, "CHARDEV_TYPE", "asciiz"),
        (73, "UVERBS_DRIVER_ID", "uint32"),
        *((table, f"TABLE_{kind}", "table") for kind, (_, table, _) in _KINDS.items()),
    )

    class table(nla):  # type: ignore[misc]
        nla_map = tuple((entry, f"ENTRY_{kind}", "entry") for kind, (_, _, entry) in _KINDS.items())

        # An administrator's dump has each region's keys too. They are never decoded.
        class entry(nla):  # type: ignore[misc]
            nla_map = (
                (3, "PORT", "uint32"),
                (26, "TYPE", "uint8"),
                (27, "STATE", "uint8"),
                (28, "PID", "uint32"),
                (29, "KERN_NAME", "asciiz"),
                (45, "MRLEN", "uint64"),
                (60, "PDN", "uint32"),
                (64, "CTXN", "uint32"),
            )

    class summary(nla):  # type: ignore[misc]
        nla_map = ((16, "ENTRY", "entry"),)

        class entry(nla):  # type: ignore[misc]
            nla_map = ((17, "NAME", "asciiz"), (18, "CURRENT", "uint64"))


class _Marshal(Marshal):  # type: ignore[misc]
    msg_map = dict.fromkeys((GET, RES_GET, GET_CHARDEV, *(_NLDEV + kind[0] for kind in _KINDS.values())), _Message)


class _Socket(AsyncNetlinkSocket):  # type: ignore[misc]
    marshal_class = _Marshal


class Link(NamedTuple):
    """A device as netlink lists it. One that is being removed has left this list, while sysfs still shows it."""

    kernel_index: int
    name: str
    protocol: str  # ib, roce, iw, opa or usnic
    driver: str | None
    objects: dict[str, int]  # by kind: qp, cq, mr, ...


async def _ask(sock: Any, command: int, flags: int, **attributes: object) -> list[Any]:
    message = _Message()
    message["attrs"] = list(attributes.items())
    return [reply async for reply in await sock.nlm_request(message, command, NLM_F_REQUEST | flags)]


async def _driver(sock: Any, index: int) -> str | None:
    try:
        (reply,) = await _ask(sock, GET_CHARDEV, 0, DEV_INDEX=index, CHARDEV_TYPE="uverbs")
    except NetlinkError:
        return None  # ib_uverbs is not loaded, or the device has just gone.
    number = reply.get("UVERBS_DRIVER_ID")
    return DRIVERS[number] if number and number < len(DRIVERS) else None


@contextlib.asynccontextmanager
async def _talk() -> AsyncIterator[Any]:
    sock = _Socket(family=NETLINK_RDMA)
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            yield sock
    except NetlinkError as error:
        raise OSError(error.code, f"RDMA netlink: {error}") from error
    finally:
        sock.close()


async def _list_links() -> list[Link]:
    async with _talk() as sock:
        devices = await _ask(sock, GET, NLM_F_DUMP)
        objects = {
            reply.get("DEV_INDEX"): {
                entry.get("NAME"): entry.get("CURRENT") for entry in reply.get("RES_SUMMARY").get_attrs("ENTRY")
            }
            for reply in await _ask(sock, RES_GET, NLM_F_DUMP)
        }
        links = []
        for device in devices:
            index, protocol = device.get("DEV_INDEX"), device.get("DEV_PROTOCOL") or "unknown"
            links.append(
                Link(index, device.get("DEV_NAME"), protocol, await _driver(sock, index), objects.get(index, {}))
            )
        return links


def list_links() -> list[Link]:
    return asyncio.run(_list_links())


Owner = int | str  # a pid, or the name of a kernel module
Owned = dict[Owner, dict[int, Counter[str]]]  # by device, then by kind of object; "mr_bytes"; and as in `_qp_counts`


def _qp_counts(entry: Any) -> dict[str, int]:
    """Of a QP that has been connected."""
    port, state = entry.get("PORT"), entry.get("STATE") or 0
    if not port or state < _READY_TO_RECEIVE:
        return {}
    return {f"qps_on_{port}": 1, f"rc_qps_on_{port}": entry.get("TYPE") == _RC, f"failed_on_{port}": state == _ERROR}


async def _objects_on(sock: Any, index: int) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for kind, (command, _, _) in _KINDS.items():
        # The device may have just gone, and older kernels do not list contexts.
        with contextlib.suppress(NetlinkError):
            for reply in await _ask(sock, _NLDEV + command, NLM_F_DUMP, DEV_INDEX=index):
                for table in reply.get_attrs(f"TABLE_{kind}"):
                    found += [(kind, entry) for entry in table.get_attrs(f"ENTRY_{kind}")]
    return found


async def _list_owned(indexes: list[int]) -> Owned:
    """Netlink's "pid" is that of the thread that made an object, and is left out once that thread has ended."""
    owned: Owned = defaultdict(lambda: defaultdict(Counter))
    process_of = functools.cache(process.process_of)
    async with _talk() as sock:
        for index in indexes:
            objects = await _objects_on(sock, index)
            context_of_pd = {entry.get("PDN"): entry.get("CTXN") for kind, entry in objects if kind == "pd"}
            contexts = [context_of_pd.get(entry.get("PDN"), entry.get("CTXN")) for _, entry in objects]
            threads = [entry.get("PID") for _, entry in objects]
            thread_in = {each: thread for each, thread in zip(contexts, threads, strict=True) if thread}
            thread_in.pop(None, None)
            for (kind, entry), context, own_thread in zip(objects, contexts, threads, strict=True):
                thread = own_thread or thread_in.get(context)
                if owner := entry.get("KERN_NAME") or (thread and process_of(thread)):
                    owned[owner][index].update({kind: 1, "mr_bytes": entry.get("MRLEN") or 0} | _qp_counts(entry))
    return dict(owned)


def list_owned(indexes: list[int]) -> Owned:
    return asyncio.run(_list_owned(indexes))
