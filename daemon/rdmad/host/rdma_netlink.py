"""RDMA netlink, which pyroute2 has no module for. The kernel answers under its own locks, so this runs in a thread."""

import asyncio
from typing import Any, NamedTuple

from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST, nla, nlmsg
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.marshal import Marshal
from pyroute2.netlink.nlsocket import AsyncNetlinkSocket

NETLINK_RDMA = 20
ANSWER_SECONDS = 30

_NLDEV = 5 << 10
GET, RES_GET, GET_CHARDEV = _NLDEV + 1, _NLDEV + 9, _NLDEV + 15

# enum rdma_driver_id, in order
DRIVERS = (
    *("unknown", "mlx5", "mlx4", "cxgb3", "cxgb4", "mthca", "bnxt_re", "ocrdma", "nes", "irdma", "pvrdma"),
    *("qedr", "hns", "usnic", "rxe", "hfi1", "qib", "efa", "siw", "erdma", "mana"),
)


class _Message(nlmsg):  # type: ignore[misc]
    nla_map = (
        (1, "DEV_INDEX", "uint32"),
        (2, "DEV_NAME", "asciiz"),
        (15, "RES_SUMMARY", "summary"),
        (67, "DEV_PROTOCOL", "asciiz"),
        (69, "CHARDEV_TYPE", "asciiz"),
        (73, "UVERBS_DRIVER_ID", "uint32"),
    )

    class summary(nla):  # type: ignore[misc]
        nla_map = ((16, "ENTRY", "entry"),)

        class entry(nla):  # type: ignore[misc]
            nla_map = ((17, "NAME", "asciiz"), (18, "CURRENT", "uint64"))


class _Marshal(Marshal):  # type: ignore[misc]
    msg_map = dict.fromkeys((GET, RES_GET, GET_CHARDEV), _Message)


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


async def _list_links() -> list[Link]:
    sock = _Socket(family=NETLINK_RDMA)
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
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
    except NetlinkError as error:
        raise OSError(error.code, f"RDMA netlink: {error}") from error
    finally:
        sock.close()


def list_links() -> list[Link]:
    return asyncio.run(_list_links())
