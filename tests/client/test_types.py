"""`mypy --strict` on a user's program."""

import re
import subprocess
import sys

from rdmad.client.aio.options import MadOptions, RequestOptions
from rdmad.protocol.connections import Request
from rdmad.protocol.mads import MadRequest

_PROGRAM = """
import array
import mmap

import numpy

import rdmad
import rdmad.sync


async def awaited(floats: numpy.typing.NDArray[numpy.float32], mapped: mmap.mmap) -> bytes:
    conn = await rdmad.connect("host", 1, fallback=False, send_wr=8, device="mlx5_0", local_addr=("", 0))
    for buffer in (b"", bytearray(), memoryview(b""), array.array("i"), floats, mapped):
        await conn.send(buffer)
    await conn.send([b"header", floats])
    await conn.write_many(b"token", floats, [(0, 0, 4)])
    await conn.read_many(b"token", floats, numpy.zeros((1, 3), dtype=int))
    await conn.send("text")  # wrong
    await conn.send(["text"])  # wrong
    await conn.recv_into(5)  # wrong
    await rdmad.connect("host", 1, fallbak=False)  # wrong
    await rdmad.listen("host", 1, send_wr="many")  # wrong
    await rdmad.subscribe_mads(None, 9, method=[1])  # wrong
    conn.abort()
    return await conn.recv()


def blocking() -> int:
    with rdmad.sync.listen("host", 1, reuse_port=True) as listener, listener.accept(timeout=30) as conn:
        conn.send(conn.recv(timeout=5))
        conn.send("text")  # wrong
        rdmad.sync.connect("host", 1, fallbak=False)  # wrong
        with conn.expose(bytearray(1), require_one_sided=True) as window:
            return conn.stats().failovers + window.one_sided + sum(len(message) for message in conn)
"""


def test_it_finds_each_mistake_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(_PROGRAM)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "program.py"], cwd=tmp_path, capture_output=True, text=True
    )
    wrong = [number for number, line in enumerate(_PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert [*map(int, re.findall(r":(\d+): error", done.stdout))] == wrong, done.stdout


def test_the_options_are_the_fields_of_the_requests():
    assert RequestOptions.__annotations__.keys() == Request.model_fields.keys()
    assert {*MadOptions.__annotations__, "device", "mgmt_class"} == MadRequest.model_fields.keys()
