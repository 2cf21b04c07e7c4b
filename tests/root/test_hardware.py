"""From a line in the kernel's log to a finding."""

import asyncio
import contextlib
import os
import time

import pytest

from rdmad.root.hardware import HardwareWatch
from tests.support.health import brief, judge, node_of, write_adapter
from tests.support.pairs import until

OURS = "mlx5_core 0000:3b:00.0"
DEAD = f"{OURS}: mlx5_health_try_recover:345:(pid 9): health recovery failed"
LAST = "mlx5_core 0000:ff:00.0: Port module event[error]: module 0, Cable error, Bad or shorted cable/module"


async def after(root, *records):
    """Each is a priority, an age in seconds and a text. A pipe in packet mode gives one to a read, as the log does."""
    reports = []
    reading, writing = os.pipe2(os.O_DIRECT)
    task = asyncio.create_task(HardwareWatch(reports.append, root, f"/proc/self/fd/{reading}").run())
    for priority, age_seconds, text in [*records, (3, 0, LAST)]:
        microseconds = int((time.monotonic() - age_seconds) * 1e6)
        os.write(writing, f"{priority},77,{microseconds},-;{text}\n SUBSYSTEM=pci\n".encode())
    await until(lambda: reports and any("ff:00" in each.address for each in reports[-1].driver_errors))
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    for descriptor in (reading, writing):
        os.close(descriptor)
    write_adapter(root, "a", "3b:00.0")
    node = await node_of(root)
    node.hardware = reports[-1]
    return node


@pytest.mark.parametrize(
    ("records", "severity"),
    [
        ([(3, 90_000, DEAD)], "failure"),
        ([(3, 9, DEAD), (6, 1, f"{OURS}: mlx5_health_try_recover:375:(pid 9): health recovery succeeded")], "warning"),
        (
            [(4, 60, f"{OURS}: mlx5_pcie_event:301:(pid 9): Detected insufficient power on the PCIe slot (27W).")],
            "warning",
        ),
        ([(3, 0, "bnxt_en 0000:3b:00.0 ens1f0np0: Firmware not responding, status: 0x448100")], "failure"),
        ([(4, 4000, f"{OURS}: temp_warn:173:(pid 0): High temperature on sensors with bit set 0 1")], None),
        ([(4, 0, f"{OURS}: cq_err_event_notifier:517:(pid 0): CQ error on CQN 0x4d2, syndrome 0x1")], None),
        (
            [
                (
                    3,
                    0,
                    f"{OURS}: mlx5_cmd_out_err:808:(pid 7): CREATE_QP(0x500) op_mod(0x0) failed, status 0x8",
                )
            ],
            None,
        ),
        ([(11, 0, DEAD)], None),
        ([(6, 0, f"{DEAD[:15]}[77]: segfault at 0 {DEAD}")], None),
        ([(3, 0, DEAD.replace("3b:00", "5e:00"))], None),
    ],
    ids=[
        "fatal",
        "recovered",
        "power",
        "bnxt",
        "long ago",
        "a user's CQ",
        "a user's QP",
        "from user space",
        "a program's name",
        "another adapter",
    ],
)
async def test_only_the_drivers_own_trouble_is_a_finding(tmp_path, records, severity):
    assert brief(judge(await after(tmp_path, *records))) == [f"{severity} driver_error a"] * bool(severity)


async def test_a_fatal_error_can_be_cleared(tmp_path):
    node = await after(tmp_path, (3, 5, DEAD))
    node.past.clear("a", None, time.time())
    assert judge(node) == []
