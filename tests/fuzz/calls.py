"""The varlink front, from the socket to the books, with a fresh simulated service for each input."""

import asyncio
import base64
import contextlib
import json
import re
import socket
import tomllib
from pathlib import Path

from rdmad.api.service import Service
from rdmad.config.settings import Config
from rdmad.server.lobby import Lobby
from rdmad.server.members import Members
from rdmad.server.varlink_front import Conversation
from tests.support.bench import Bench

# A call may rightly wait: for a setup slot, a MAD or an event.
WAIT_SECONDS = 0.25
MAX_CALLS = 12
CONFIG = Config.model_validate(tomllib.loads('pool.reserve = 0\npool.limit = "64 MiB"'))


async def _converse(ours, data):
    loop = asyncio.get_running_loop()
    replies = b""
    for message in data.split(b"\0")[:MAX_CALLS]:
        for name in (b"id", b"slab"):
            if found := re.search(b'"%b":"([^"]+)"' % name, replies):
                message = message.replace(b"@" + name, found[1])
        # A oneway call has no reply, so a second call marks the end.
        await loop.sock_sendall(ours, message + b'\0{"method":"the.end.Now"}\0')
        heard = b""
        while not heard.endswith(b'"interface":"the.end"}}\0'):
            heard += (chunk := await loop.sock_recv(ours, 1 << 16))
            assert chunk, "the daemon hung up"
        for reply in heard.split(b"\0")[:-1]:
            assert isinstance(json.loads(reply)["parameters"], dict)
        replies += heard


async def varlink(data):
    """Calls that end in NUL. `@id` and `@slab` stand for the first that the daemon has named."""
    service = Service(CONFIG, simulate=True)
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    before = asyncio.all_tasks()
    serving = asyncio.create_task(Conversation(service, theirs, Members(Path("/"))).serve(Lobby(1, 1)))
    try:
        with ours, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                await _converse(ours, data)
    finally:
        started = asyncio.all_tasks() - before
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)
        for subscriber in list(service.mads.by_id.values()):
            if release := service.mads.end(subscriber):
                await release
        service.processes.close()
        service.clients.close()
        if service._timer:
            service._timer.cancel()
        if not serving.cancelled():
            serving.result()
    bench = Bench.__new__(Bench)
    bench.books = service.books
    bench.audit()


def _call(method, /, **parameters):
    name = method if "." in method else f"io.rdmad.Broker.{method}"
    return json.dumps({"method": name, "parameters": parameters}, separators=(",", ":")).encode()


_OPEN = _call("Open", send_wr=16, recv_wr=16, block_size=64, inline=64, will_confirm=True, peer="::1")
_FAULTS = [
    {"kind": "fail_create", "errno": "ENOMEM", "count": 2, "stage": "create_qp"},
    {"kind": "fragment", "max_order": 2},
    {"kind": "port_down", "port": 1},
    {"kind": "remove"},
    {"kind": "rename", "new_name": "other"},
    {"kind": "set_gids", "gids": []},
]
_SCRIPTS = [
    [_OPEN, _call("Confirm", id="@id", send_wr=16, recv_wr=32, inline=64), _call("Close", id="@id")],
    [_OPEN, _call("Refuse", id="@id", errno=12, stage="create_qp", final=True), _call("Retry", id="@id", avoid=["a"])],
    [_OPEN, _call("FetchSlab", id="@slab"), _call("Reattach", connections=["@id"], slabs=["x"], pins=[], last=True)],
    [_OPEN, _call("ListConnections", limit=1, cursor="0", state="offered"), _call("GetPool"), _call("GetStatus")],
    [_call("GetDevice", name="sim0"), _call("Pin", id="p", device_id="@id", size_bytes=4096), _call("Unpin", id="p")],
    [_call("Attach", client="a"), _call("ReportPinFailure", errno="ENOMEM", size_bytes=4096)],
    [_call("Explain", send_wr=4096, min_send_wr=8, pooled=False, fallback=False, holder="a"), _call("ListDevices")],
    [
        _call("OpenMadQueue", mgmt_class=9, methods=[5], max_messages=4),
        _call("SendMad", id="@id", mad=base64.b64encode(b"\1\x09\1\1" + bytes(20)).decode(), lid=1, timeout_ms=1),
        _call("ReceiveMads", id="@id", max=2),
    ],
    [_call("org.varlink.service.GetInterfaceDescription", interface="io.rdmad.Broker"), _call("Subscribe", all=True)],
    [b'{"method":"org.varlink.service.GetInfo","oneway":true,"more":false}', b"[[{", b""],
    *([_OPEN, _call("InjectFault", name="sim0", **fault), _OPEN] for fault in _FAULTS),
]
SEEDS = [b"\0".join(script) for script in _SCRIPTS]
