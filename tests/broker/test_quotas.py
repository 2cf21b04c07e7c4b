import gc

import pytest

from rdmad.api.explain import explain
from rdmad.broker.books import Books
from rdmad.config.settings import Config
from rdmad.host.cgroups import Place
from rdmad.host.process import Facts
from rdmad.protocol.connections import Request
from rdmad.protocol.errors import Refused
from rdmad.protocol.usage import Pin
from tests.support.bench import Bench
from tests.support.daemon import device


def process(bench, pid, *cgroups, **facts):
    bench.books.learn(bench.holder(pid), Facts(place=Place(cgroups, cgroups), **facts))
    return pid


def test_each_job_has_a_quota_of_its_own_which_its_processes_share_and_which_goes_with_them():
    bench = Bench('[[quota]]\neach = "job"\ncgroup = "/slurm"\nconnections = 1\n' + device())
    for pid, job in ((1, 10), (2, 10), (3, 11)):
        process(bench, pid, "/system.slice/slurmd.service", f"/slurm/uid_7/job_{job}/step_{pid}")
    process(bench, 4, "/system.slice/other.service")
    grants = [bench.show(bench.open(pid)) for pid in (1, 2, 3, 4, 4)]
    assert [each.reason for each in grants] == [None, "quota_count", None, None, None]
    assert "the quota of job slurm:10" in grants[1].detail
    bench.books.reconfigure(bench.config)
    assert bench.show(bench.open(3)).reason == "quota_count"
    bench.broker.holder_exited(bench.holder(3))
    gc.collect()
    assert list(bench.books.quotas[0].by_job) == ["slurm:10"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('each = "job"\ncgroup = "/a.slice"\nhca_object = 1', "crash the kernel"),
        ('cgroup = "/a.slice/b.service"\nhca_handle = 1', "only for a slice"),
        ('each = "job"\nholder = "web"\nbytes = 1', "only for processes"),
        ('holder = "web"\nmemlock = 1', "only for processes"),
        ('each = "job"\nuser = 1\ncgroup = "/a"\nbytes = 1', "at most one of"),
        ('each = "job"', "at least one of"),
        ("bytes = 1", "exactly one of"),
    ],
)
def test_a_quota_that_makes_no_sense_says_why(keys, words):
    with pytest.raises(ValueError, match=words):
        Bench(f"[[quota]]\n{keys}")


def test_a_quota_stops_a_holder_that_never_frees_before_others_suffer():
    bench = Bench('pool.limit = "32MiB"\n[[quota]]\nuser = "leaky"\nbytes = "8MiB"\n' + device())
    leaky = process(bench, 1, uid=1000, user="leaky")
    grants = [bench.show(bench.open(leaky)) for _ in range(40)]
    assert (grants[0].send_wr, grants[-1].reason) == (64, "quota_bytes")
    assert "the quota of user leaky" in grants[-1].detail
    assert 6 << 20 <= bench.holder(leaky).account.charged_bytes <= 8 << 20
    with pytest.raises(Refused, match="quota"):
        bench.broker.pin(bench.holder(leaky), Pin(id="p", device_id=grants[0].device_id, size_bytes=4 << 20))
    assert bench.show(bench.open(process(bench, 2, uid=1001))).send_wr == 64
    bench.broker.holder_exited(bench.holder(leaky))
    assert (bench.books.quotas[0].budget.used_bytes, bench.books.quotas[0].connections) == (0, 0)


def test_a_cgroups_quota_is_shared_by_all_below_it_and_follows_a_move():
    bench = Bench('[[quota]]\ncgroup = "gpu.slice/"\nconnections = 2\n' + device())
    inside = [process(bench, pid, f"/gpu.slice/job{pid}.service") for pid in (1, 2, 3)]
    assert [bench.show(bench.open(pid)).reason for pid in inside] == [None, None, "quota_count"]
    assert bench.show(bench.open(process(bench, 4, "/gpu.slice2"))).reason is None
    process(bench, 1, "/other.slice")
    assert bench.show(bench.open(3)).reason is None


def test_explain_shows_the_ladder_that_open_then_gets_and_takes_nothing():
    bench = Bench(device("a", memory="64KiB") + device("b"))
    bench.fault("a", "fail_create", count=1)
    foreseen = explain(bench.broker, bench.holder(1), Request(send_wr=256, recv_wr=768), None)
    assert (bench.books.ledger.slabs_made, bench.books.sizing_steps, bench.simulator.devices["a"].failures_left) == (
        0,
        {},
        1,
    )
    grant = bench.show(bench.open(1, send_wr=256, recv_wr=768))
    assert (foreseen.attempts, foreseen.detail) == (grant.attempts, grant.detail)
    assert [each.send_wr for each in foreseen.attempts] == [256, 128, 64, 32]


def test_a_process_that_has_dropped_root_counts_as_its_user_once_it_holds_nothing():
    books = Books(Config(), 1 << 30, lambda: 0)
    holder = books.holder("pid:7", 7, 0)
    holder.subscriptions = 1
    books.learn(holder, Facts(uid=1000))
    assert holder.account.owner is None
    holder.subscriptions = 0
    books.learn(holder, Facts(uid=1000))
    assert holder.account.owner == 1000
