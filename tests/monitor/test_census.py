import subprocess
from collections import Counter

from rdmad.monitor import holder_views
from rdmad.monitor.census import Census
from tests.support.bench import Bench
from tests.support.daemon import device


async def test_a_holder_is_listed_once_and_remembered_with_its_peaks():
    bench = Bench(device("mlx5_0"))
    bench.simulator.devices["mlx5_0"].kernel_index = 4
    owned = {}
    census = Census(bench.broker, lambda indexes: dict(owned))

    async def survey():
        await census.refresh(however_fresh=True)
        return [(each.name, each.managed, each.qps) for each in map(holder_views.holder, census.entries())]

    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as ours,
    ):
        bench.open(ours.pid)
        owned |= {
            who: {4: Counter(qp=count)}
            for who, count in ((job.pid, 90), (ours.pid, 1), ("nvme_rdma", 8), ("ib_core", 1))
        }
        assert await survey() == [
            (f"pid:{ours.pid}", True, 1),
            (f"pid:{job.pid}", False, 90),
            ("kernel:nvme_rdma", False, 8),
        ]
        del owned[job.pid]
        assert len(await survey()) == 2
    bench.broker.holder_exited(bench.holder(ours.pid))
    assert await survey() == [("kernel:nvme_rdma", False, 8)]
    gone = [
        (each.state, each.command, each.peak.qps, each.peak.connections)
        for each in map(holder_views.holder, census.departed.values())
    ]
    assert gone == [("exited", "cat", 1, 1), ("exited", "cat", 90, 0)]
