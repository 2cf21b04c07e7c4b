"""A script stands in for bpftrace, and a folder for the kernel's modules. tests/systemd has the real ones."""

import asyncio
from pathlib import Path

import pytest

from rdmad.root import tracer

BPFTRACE = """#!/bin/sh
echo $$ >>"$0.pids"
echo '{"type": "printf", "data": "ready"}'
exec sleep 600
"""


async def test_bpftrace_is_replaced_when_a_probed_module_comes_or_is_reloaded(tmp_path, monkeypatch):
    async def next_states(count):
        async with asyncio.timeout(60):
            return [await states.get() for _ in range(count)]

    (script := tmp_path / "bpftrace").write_text(BPFTRACE)
    script.chmod(0o755)
    for name in ("ib_uverbs", "reloaded"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tracer, "_MODULES", tmp_path)
    monkeypatch.setattr(tracer, "_prepare", lambda: (str(script), ""))
    monkeypatch.setattr(tracer, "LOOK_AT_MODULES_SECONDS", 0.01)
    states = asyncio.Queue()
    running = asyncio.create_task(tracer.Tracer(lambda is_on, _: states.put_nowait(is_on), print).run())
    try:
        assert await next_states(1) == [True]
        (tmp_path / "mlx5_ib").mkdir()
        assert await next_states(2) == [False, True]
        (tmp_path / "reloaded").rename(tmp_path / "ib_uverbs")
        assert await next_states(2) == [False, True]
        pids = (tmp_path / "bpftrace.pids").read_text().split()
        assert [Path("/proc", pid).exists() for pid in pids] == [False, False, True]
    finally:
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    assert not Path("/proc", pids[-1]).exists()
