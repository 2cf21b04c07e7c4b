"""The CPU that an idle daemon takes with 16 ports, its checks and all, on a made-up tree."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.clients import cpu_percent
from benchmarks.harness import Line
from rdmad.config.settings import Doctor
from rdmad.server.port_metrics import FAMILIES
from tests.support.daemon import Daemon
from tests.support.health import GPU, write_adapter, write_function
from tests.support.sysfs import write_tree

PORTS = 16
GPUS = 8
OTHER_FUNCTIONS = 300


def lines():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        counters = {f"ports/1/{kind}/{name}": 7 for kind in ("counters", "hw_counters") for name in FAMILIES[kind]}
        for number in range(PORTS):
            write_adapter(
                root, f"mlx5_{number}", "00:01.0", "01:00.0", f"02:{number:02x}.0", f"{0x10 + number:02x}:00.0"
            )
            write_tree(root / f"class/infiniband/mlx5_{number}", counters)
        for number in range(GPUS):
            write_function(root, "00:01.0", "01:00.0", f"02:{0x10 + number:02x}.0", f"{0x30 + number:02x}:00.0", **GPU)
        for number in range(OTHER_FUNCTIONS):
            write_function(root, f"f{number // 256}:{number // 8 % 32:02x}.{number % 8}", **{"class": "0x088000"})
        with Daemon("", "--sysfs", root, simulate=False) as daemon:
            assert daemon.get("/v1/status")["devices"] == PORTS
            seconds = Doctor().every_seconds  # So that each round has one run of every check.
            percent = partial(cpu_percent, [daemon.process.pid], seconds)
            yield Line(f"Idle with {PORTS} ports and all checks", "% of a core", percent, None, 0.5, 0.1)
