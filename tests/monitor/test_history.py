import asyncio
import contextlib
import errno
import gc
import sqlite3
import threading
import time
import tracemalloc

import pytest

from rdmad.broker.root_link import RootLink
from rdmad.diagnosis.checks import refusals as refusals_check
from rdmad.host.history_file import HistoryFile
from rdmad.monitor import history, incidents, jobs, peers
from rdmad.monitor.monitor import Monitor
from rdmad.policy.steady_clock import SteadyClock
from rdmad.protocol.incidents import Incident
from rdmad.protocol.jobs import Peer
from rdmad.protocol.traces import QpPath, Trace
from tests.support.bench import Bench
from tests.support.pairs import until


def refusal(pid, job=1, uid=0, age_seconds=0, **more):
    cgroups = [f"/slurm/uid_{uid}/job_{job}"]
    return Trace(
        time=time.time() - age_seconds,
        pid=pid,
        uid=uid,
        vouched_cgroups=cgroups,
        call="ibv_reg_mr",
        errno="ENOMEM",
        **more,
    )


@contextlib.asynccontextmanager
async def monitoring(folder):
    monitor = Monitor(broker := Bench().broker, RootLink(broker.books), folder)
    task = asyncio.create_task(monitor.run(asyncio.Event()))
    await monitor.loaded.wait()
    await asyncio.sleep(0)
    try:
        yield monitor
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def kept(monitor):
    return [(each.item.pid, each.item.count) for each in monitor.incidents.of_job(None)]


async def test_repeats_are_one_record_and_old_ones_go(tmp_path, monkeypatch):
    async with monitoring(tmp_path) as monitor:
        for trace in (refusal(1), refusal(1, count=99), refusal(2), refusal(3, job=2, age_seconds=31 * 86_400)):
            monitor.add(trace)
        assert kept(monitor) == [(1, 100), (2, 1), (3, 1)]
    monkeypatch.setattr("rdmad.monitor.monitor.EXPIRE_EVERY_SECONDS", 0.001)
    async with monitoring(tmp_path) as monitor:
        await until(lambda: kept(monitor) == [(1, 100), (2, 1)])
        assert (monitor.jobs.named("1")[0].refusals, monitor.jobs.named("slurm:2")) == (101, [])


async def test_a_start_with_the_clock_a_month_fast_erases_nothing(tmp_path, monkeypatch):
    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1))
    with monkeypatch.context() as fast:
        fast.setattr(time, "time", lambda real=time.time: real() + 31 * 86_400)
        async with monitoring(tmp_path):
            pass
    async with monitoring(tmp_path) as monitor:
        assert (kept(monitor), monitor.jobs.count()) == ([(1, 1)], 1)


def test_a_clock_that_jumps_ahead_is_believed_only_once_it_has_stayed():
    clock = SteadyClock(3)
    assert [clock.look(wall, at) for at, wall in enumerate([100, 101, 102, 903, 904, 905])] == [
        None,
        None,
        102,
        103,
        104,
        905,
    ]


async def test_a_history_that_cannot_be_opened_at_first_is_tried_again_and_joined(tmp_path, monkeypatch):
    monkeypatch.setattr("rdmad.monitor.monitor.RETRY_SECONDS", 0.01)
    folder, away = tmp_path / "history", tmp_path / "away"
    async with monitoring(folder) as monitor:
        monitor.add(refusal(1))
    folder.rename(away)
    folder.touch()
    async with monitoring(folder) as monitor:
        monitor.add(refusal(2))
        assert monitor.history.error
        # In one step, or a try in between would make a new folder.
        (tmp_path / "link").symlink_to(away)
        (tmp_path / "link").replace(folder)
        await until(lambda: not monitor.history.error, 20)
        assert kept(monitor) == [(1, 1), (2, 1)]
    async with monitoring(folder) as monitor:
        assert (kept(monitor), [job.refusals for job in monitor.jobs.named("slurm:1")]) == ([(1, 1), (2, 1)], [2])


async def test_neither_a_user_nor_a_job_pushes_out_anothers(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOBS", 50)
    monkeypatch.setattr(incidents, "MAX_INCIDENTS", 50)
    monkeypatch.setattr(incidents, "MAX_INCIDENTS_OF_ONE_JOB", 10)
    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1, job=1, uid=0))
        for pid in range(2, 500):
            monitor.add(refusal(pid, job=2, uid=0))
            monitor.add(refusal(pid, job=1000 + pid, uid=7))
    async with monitoring(tmp_path) as monitor:
        assert (len(kept(monitor)), kept(monitor)[0], monitor.jobs.count()) == (50, (1, 1), 50)
        assert monitor.jobs.named("slurm:1") and monitor.jobs.named("slurm:1499")
    with contextlib.closing(sqlite3.connect(tmp_path / "history.sqlite3")) as db:
        assert db.execute("SELECT count(*) FROM records").fetchone() == (100,)


async def test_users_who_share_a_unit_do_not_push_each_other_out(monkeypatch):
    monkeypatch.setattr(incidents, "MAX_INCIDENTS_OF_ONE_JOB", 3)
    async with monitoring(None) as monitor:
        for pid, uid in enumerate([1, 2, 2, 2, 2, 2], 1):
            monitor.add(refusal(pid, uid=uid))
        assert [each.item.pid for each in monitor.incidents.of_job("slurm:1")] == [1, 4, 5, 6]


async def test_a_holders_report_marks_a_refusal_as_handled_whichever_comes_first():
    async with monitoring(None) as monitor:
        monitor.add(refusal(1))
        for pid in (1, 2):
            monitor.incidents.note_report(Bench().holder(pid), "register", 12)
        monitor.incidents.note_report(Bench().holder(3), "create_qp", 12)
        monitor.add(refusal(2))
        monitor.add(refusal(3))
        assert [each.item.handled for each in monitor.incidents.of_job(None)] == [True, True, False]


@pytest.fixture
def disk(monkeypatch):
    """Its writes wait until it is let go, and their sizes are noted."""
    write, disk = HistoryFile.write, threading.Event()
    disk.writes = []

    def waiting_write(file, changes, **options):
        disk.writes.append(len(changes))
        disk.wait()
        write(file, changes, **options)

    monkeypatch.setattr(HistoryFile, "write", waiting_write)
    yield disk
    disk.set()


async def test_a_disk_that_hangs_costs_no_memory_and_catches_up(tmp_path, monkeypatch, disk):
    def bytes_after(pids):
        for pid in pids:
            monitor.add(refusal(pid))
        gc.collect()
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, history.__file__)])
        return sum(each.size for each in snapshot.traces)

    monkeypatch.setattr(incidents, "MAX_INCIDENTS", 3)
    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1))
        await until(lambda: disk.writes)
        tracemalloc.start()
        try:
            growth_bytes = bytes_after(range(2, 2000))
        finally:
            tracemalloc.stop()
            disk.set()
    assert growth_bytes < 4096
    with contextlib.closing(sqlite3.connect(tmp_path / "history.sqlite3")) as db:
        pids = db.execute(
            "SELECT json_extract(CAST(json AS TEXT), '$.pid') FROM records WHERE kind = 'incident'"
        ).fetchall()
    assert pids == [(1997,), (1998,), (1999,)]


async def test_a_burst_is_written_whole_in_small_parts(tmp_path, monkeypatch, disk):
    monkeypatch.setattr(history, "MAX_CHANGES_IN_ONE_WRITE", 10)
    disk.set()
    async with monitoring(tmp_path) as monitor:
        for pid in range(1, 25):
            monitor.add(refusal(pid))
        await until(lambda: sum(disk.writes) == 25)
        assert disk.writes == [10, 10, 5]
    async with monitoring(tmp_path) as monitor:
        assert kept(monitor) == [(pid, 1) for pid in range(1, 25)]


async def test_changes_that_come_during_a_write_are_gathered_too(tmp_path, monkeypatch):
    write, loop, writes = HistoryFile.write, asyncio.get_running_loop(), []

    def write_with_news(file, changes, **options):
        writes.append(len(changes))
        loop.call_soon_threadsafe(add_one_now_and_one_soon)
        write(file, changes, **options)

    def add_one_now_and_one_soon():
        if len(writes) == 1:
            monitor.add(refusal(2))
            loop.call_later(history.GATHER_SECONDS / 2, monitor.add, refusal(3))

    monkeypatch.setattr(HistoryFile, "write", write_with_news)
    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1))
        await until(lambda: len(writes) == 2)
        assert writes == [2, 3]  # Each has the job's record too.


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_stop_during_a_stalled_write_loses_nothing(tmp_path, monkeypatch, disk, is_deleted):
    monkeypatch.setattr(history, "MAX_CHANGES_IN_ONE_WRITE", 2)
    async with monitoring(tmp_path) as monitor:
        for pid in range(1, 9):
            monitor.add(refusal(pid))
        await until(lambda: disk.writes)
        monitor.add(refusal(1))
        if is_deleted:
            for path in list(tmp_path.iterdir()):
                path.unlink()
        asyncio.get_running_loop().call_later(0.05, disk.set)
    async with monitoring(tmp_path) as monitor:
        assert kept(monitor) == [(1, 2), *((pid, 1) for pid in range(2, 9))]


async def test_a_disk_that_hangs_does_not_hold_up_a_stop(tmp_path, monkeypatch, disk, caplog):
    monkeypatch.setattr(history, "STOP_SECONDS", 0.01)
    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1))
    assert "the last changes to the history may be lost" in caplog.text


async def test_a_deleted_file_is_written_anew(tmp_path):
    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1))
        await asyncio.sleep(2 * history.GATHER_SECONDS)
        for path in list(tmp_path.iterdir()):
            path.unlink()
        monitor.add(refusal(2))
        await until((tmp_path / "history.sqlite3").exists)
    async with monitoring(tmp_path) as monitor:
        assert kept(monitor) == [(1, 1), (2, 1)]


@pytest.mark.parametrize("damage", ["PRAGMA user_version = 3", "UPDATE records SET json = '{}'", None])
async def test_a_damaged_or_newer_file_is_set_aside(tmp_path, damage):
    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1))
    if damage:
        with contextlib.closing(sqlite3.connect(tmp_path / "history.sqlite3", isolation_level=None)) as db:
            db.execute(damage)
    else:
        (tmp_path / "history.sqlite3").write_bytes(b"not a database" * 99)
    async with monitoring(tmp_path) as monitor:
        assert (kept(monitor), monitor.history.error) == ([], None)
    assert list(tmp_path.glob("history.sqlite3.set-aside-*"))


async def test_without_a_usable_folder_it_goes_on_in_memory_and_says_so(tmp_path):
    (tmp_path / "file").touch()
    async with monitoring(tmp_path / "file/history") as monitor:
        monitor.add(refusal(1))
        assert kept(monitor) == [(1, 1)] and "cannot keep the history" in monitor.history.error


async def test_processes_that_were_only_counted_give_no_finding_if_the_named_ones_went_on(tmp_path):
    def subjects():
        return {
            each.subject for each in refusals_check.refusals((one.item for one in monitor.incidents.of_job(None)), 0)
        }

    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1))
        monitor.add(Trace(time=time.time(), uid=0, call="ibv_reg_mr", errno="ENOMEM", count=64))
        assert subjects() == {"slurm:1", "uid:0"}
        monitor.incidents.note_report(Bench().holder(1), "register", errno.ENOMEM)
        assert subjects() == set()


async def test_ten_times_the_peers_and_incidents_that_are_kept_stay_within_the_bounds(tmp_path, monkeypatch):
    for module, name in ((peers, "MAX_PEERS"), (incidents, "MAX_INCIDENTS")):
        monkeypatch.setattr(module, name, 600)
    async with monitoring(tmp_path) as monitor:
        for number in range(6000):
            path = QpPath(port=1, peer_lid=number % 1000 + 1)
            facts = {"call": "ibv_modify_qp", "errno": None, "path": path, "count": 100}
            monitor.add(connected := refusal(1, job=number // 1000).model_copy(update=facts))
            monitor.add(connected.model_copy(update={"call": "ibv_poll_cq", "status": 12}))
        last = list(monitor.peers.of_job("slurm:5"))
        assert (len(last), sum(each.qps for each in last)) == (peers.MAX_PEERS_OF_ONE_JOB + 1, 100_000)
    async with monitoring(tmp_path) as monitor:
        assert [len(monitor.history.loaded(model)) for model in (Peer, Incident)] == [600, 600]
        assert list(monitor.peers.of_job("slurm:5")) == last
        assert next(iter(monitor.incidents.of_job("slurm:5"))).item.peer == "LID 1"


@pytest.mark.parametrize(("uid", "refusals", "peak_bytes"), [(1000, 2, 4096), (1001, 1, 0)])
async def test_an_id_that_comes_back_is_the_same_job_only_for_the_same_user(tmp_path, uid, refusals, peak_bytes):
    async with monitoring(tmp_path) as monitor:
        monitor.add(refusal(1, uid=1000, age_seconds=60, pinned_bytes=4096))
        await monitor.jobs.update([])
        assert [each.item.id for each in monitor.jobs.in_state("ended")] == ["slurm:1"]
        monitor.add(refusal(2, uid=uid))
    async with monitoring(tmp_path) as monitor:
        (job,) = monitor.jobs.named("slurm:1")
        assert (job.uid, job.refusals, job.peak.pinned_bytes) == (uid, refusals, peak_bytes)
