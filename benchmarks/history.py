"""python -m benchmarks.history [REFUSALS]

Floods a daemon with jobs, incidents and peers as rdmad-root would report them, and checks its bounds. It needs root.
"""

import sys
import time
from pathlib import Path

from rdmad.host.history_file import MAX_FILE_BYTES
from rdmad.protocol.traces import MAX_TRACES_IN_ONE_REPORT
from tests.support.daemon import Daemon

JOBS = 10_000
USERS = 20
MAX_GROWTH_BYTES = 128 << 20  # Four full tables: jobs, incidents, peers, and processes with QPs.
MAX_SCRAPE_BYTES = 256 << 10
PINNING = {"size_bytes": 1 << 20, "needed_bytes": 1 << 20, "limit_bytes": 65_536, "hard_limit_bytes": 65_536}


def _trace(number: int, count: int) -> dict[str, object]:
    """Each is from a process of its own, so none is a repeat."""
    job = number * JOBS // count
    cgroup = f"/system.slice/slurmstepd.scope/job_{job}/step_0/user/task_0"
    who = {
        "pid": number + 1,
        "uid": 1000 + job % USERS,
        "command": "train",
        "cgroup": cgroup,
        "vouched_cgroups": [cgroup],
    }
    who |= {"time": time.time(), "device": "sim0"}
    path = {"port": 1, "gid_index": 0, "peer_gid": f"::ffff:10.0.{number >> 8 & 255}.{number & 255}", "mtu": 4096}
    match number % 10:
        case 0:
            return who | {"call": "ibv_modify_qp", "path": path, "count": 100}
        case 1:
            return who | {"call": "ibv_poll_cq", "path": path, "status": 12}
    return who | {"call": "ibv_reg_mr", "errno": "ENOMEM", "pinning": PINNING}


def _scrape(daemon: Daemon) -> tuple[int, float]:
    """Its size, and the best of several times in milliseconds."""
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        size_bytes = len(daemon.get("/metrics"))
        seconds.append(time.perf_counter() - started)
    return size_bytes, min(seconds) * 1e3


def main(count: int) -> None:
    with Daemon() as daemon:
        root = daemon.varlink()
        before_bytes, (_, before_ms) = daemon.metric("rdmad_process_resident_memory_bytes"), _scrape(daemon)
        started = time.monotonic()
        for first in range(0, count, MAX_TRACES_IN_ONE_REPORT):
            traces = [_trace(number, count) for number in range(first, min(first + MAX_TRACES_IN_ONE_REPORT, count))]
            root.call("ReportFromRoot", tracing={"is_on": True, "detail": "a benchmark"}, traces=traces)
        rate = count / (time.monotonic() - started)
        kept = [daemon.get(f"/v1/{path}limit=1")["total"] for path in ("jobs?state=ended&", "incidents?")]
        growth_bytes = daemon.metric("rdmad_process_resident_memory_bytes") - before_bytes
        file_bytes = sum(each.stat().st_size for each in Path(daemon.folder).glob("history.*"))
        scrape_bytes, scrape_ms = _scrape(daemon)
        print(f"{daemon.metric('rdmad_refusals_total'):.0f} refusals of {JOBS} jobs, at {rate:.0f} a second")
        print(f"Kept: {kept[0]} ended jobs and {kept[1]} incidents, in {file_bytes / 2**20:.1f} MiB of files")
        print(f"The daemon grew by {growth_bytes / 2**20:.1f} MiB")
        print(f"A scrape has {scrape_bytes} bytes, and takes {scrape_ms / before_ms:.2f} times as long as before")
    if growth_bytes > MAX_GROWTH_BYTES or file_bytes > MAX_FILE_BYTES or scrape_bytes > MAX_SCRAPE_BYTES:
        sys.exit("That is past a bound.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
