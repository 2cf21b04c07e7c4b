"""The daemon's side of `rdmactl run`, on the simulator. The calls are those that the preload library makes."""

import pytest

from rdmad.broker.root_link import RootLink
from rdmad.monitor.monitor import Monitor
from rdmad.protocol.traces import Trace
from tests.support.bench import Bench
from tests.support.daemon import device, eventually

MIB = 1 << 20
NOTHING = {"qps": 0, "size_bytes": 0}


def caps(send_wr, recv_wr, inline=0, sge=1):
    return {"send_wr": send_wr, "recv_wr": recv_wr, "send_sge": sge, "recv_sge": 1, "inline": inline}


def made(serial, send_wr=128, **more):
    sizes = {"asked": caps(128, 64), "send_wr": send_wr, "recv_wr": 64, "inline": 0}
    return {"serial": serial, "device": "sim0", **sizes, "errno": 0, "met_quota": False, **more}


def joined(daemon):
    line = daemon.varlink()
    line.call("RunJoin", version=2, run=255)
    return line


def test_the_limits_that_rungs_are_chosen_by(start_daemon):
    config = 'devices.no_grants = ["kept"]\n' + "".join(device(name, name) for name in ("mlx5", "irdma", "rxe"))
    line = start_daemon(config + device("kept")).varlink()

    def limits(name, asked, *keys):
        return [line.call("RunLimits", device=name, asked=asked)[key] for key in keys]

    assert [limits("mlx5", caps(20_000, 1, inline), "max_send_wr") for inline in (0, 256)] == [[8192], [4096]]
    assert limits("irdma", caps(128, 10_000), "max_recv_wr", "max_inline", "min_send_wr") == [4063, 101, 16]
    assert limits("rxe", caps(65_536, 196_608), "max_recv_wr", "software") == [1 << 20, True]
    assert [limits(name, caps(1, 1), "may_cut", "probed") for name in ("kept", "absent")] == [
        [False, True],
        [True, False],
    ]


def test_reported_qps_are_shown_and_go_with_their_device_or_their_socket(start_daemon):
    daemon = start_daemon(device() + device("sim1"))
    line, qps = joined(daemon), [made(1), made(2, 16, errno=12), made(3, device="sim1"), made(4, device="absent")]
    line.call("RunReport", made=qps, regions=[{"device": "sim0", "count": 2, "size_bytes": MIB}], promised=NOTHING)
    ours = daemon.open()
    first, second, third, fourth = daemon.get("/v1/connections")["items"]
    assert (first["elastic"], second["elastic"], fourth["id"], ours["elastic"]) == (False, True, ours["id"], False)
    assert daemon.show(second)["attempts"][0] == {
        "device": "sim0",
        "send_wr": 128,
        "recv_wr": 64,
        "refused": "no_memory",
    }
    assert "16/64 (elastic)" in daemon.ctl("connections").stdout
    holder = daemon.get(f"/v1/holders/{first['holder']}")
    assert (holder["connections"], holder["registered_bytes"], daemon.metric("rdmad_connections")) == (3, MIB, 4)
    daemon.close(ours)
    assert daemon.get("/v1/status")["queue_memory"]["used_bytes"] == 0
    line.call("RunReport", gone=[1, 99], promised=NOTHING)
    daemon.fault("sim0", "remove")
    assert daemon.get("/v1/connections")["items"] == [third]
    line.close()
    eventually(daemon.is_empty)


def test_leases_add_up_to_the_quota_and_no_more(start_daemon, tmp_path):
    daemon = start_daemon(f'{device()}[[quota]]\nuser = {tmp_path.stat().st_uid}\nbytes = "80MiB"\nconnections = 2\n')
    line = joined(daemon)

    def lease(promised_mib, need_mib, qps=0, **more):
        promised, need = {"size_bytes": promised_mib * MIB}, {"size_bytes": need_mib * MIB, "qps": qps}
        answer = line.call("RunReport", promised=promised, need=need, **more)
        return None if answer["refused"] else answer["spare_bytes"] // MIB

    def used_mib():
        return daemon.get("/v1/status")["quotas"][0]["used_bytes"] / MIB

    assert (lease(0, 16), used_mib()) == (8, 24)
    assert (lease(16, 64), lease(16, 65), used_mib()) == (0, None, 16)
    assert (lease(16, 44, optional=True), lease(16, 45, optional=True)) == (2, None)
    assert lease(0, 0, qps=1, made=[made(1), made(2)]) is None
    failure = {"call": "ibv_create_qp", "device": "sim0", "errno": 12, "count": 1, "size_bytes": 0, "address": 0}
    said = line.call("RunFailed", **failure, asked=caps(1, 1), met_quota=True, elastic=True)["line"]
    assert "2 of 2" in said and "Raise `connections`" in said
    # A second start, as after an exec, ends the first.
    joined(daemon)
    assert (used_mib(), line.ask("RunReport", promised=NOTHING)["error"]) == (0, "io.rdmad.Broker.Conflict")


@pytest.mark.parametrize(
    ("errno", "asked", "words"),
    [
        (22, caps(40_000, 1), "max_qp_wr is 32768"),
        (0, caps(40_000, 1), "EINVAL"),
        (22, caps(1, 1, 4096), None),
        (95, caps(8, 8), None),
    ],
)
def test_a_providers_own_refusal_is_recorded_for_the_caller(start_daemon, errno, asked, words):
    daemon = start_daemon(device())
    failure = {"call": "ibv_create_qp", "device": "sim0", "errno": errno, "count": 3, "size_bytes": 0, "address": 0}
    line = joined(daemon)
    said = line.call("RunFailed", **failure, asked=asked, met_quota=False, elastic=False)["line"]
    assert words in said if words else said == ""
    assert [each["count"] for each in daemon.get("/v1/refusals")["items"]] == [3] * bool(words)
    assert (
        "InvalidParameter"
        in line.ask("RunFailed", **failure, asked=asked, met_quota=False, elastic=False, pid=1)["error"]
    )


@pytest.mark.parametrize("order", ["kernel own", "own kernel", "own kernel kernel own"])
async def test_a_failure_that_the_kernel_and_the_program_both_tell_of_counts_once(order):
    monitor = Monitor(broker := Bench().broker, RootLink(broker.books), None)
    trace = Trace(time=1e12, pid=5, uid=5, vouched_cgroups=["/slurm/job_1"], call="ibv_create_qp", errno="ENOMEM")
    for source in order.split():
        monitor.add(trace) if source == "kernel" else monitor.add_own(trace, None, could_be_elastic=True)
    monitor.incidents.note_report(Bench().holder(5), "create_qp", 12)
    (kept,), count = monitor.incidents.of_job(None), order.count("own")
    assert (kept.item.count, kept.item.handled, monitor.jobs.named("1")[0].refusals) == (count, False, count)


@pytest.mark.parametrize("order", [("kernel", "own"), ("own", "kernel")])
@pytest.mark.parametrize("knows", ["kernel", "own"])
async def test_a_failure_counts_once_though_only_one_source_has_the_evidence(order, knows):
    monitor = Monitor(broker := Bench().broker, RootLink(broker.books), None)
    for source in order:
        pinning = {"size_bytes": 8192, "needed_bytes": 8192, "limit_bytes": 4096} if source == knows else None
        trace = Trace(time=1e12, pid=5, uid=5, call="ibv_create_qp", errno="ENOMEM", pinning=pinning)
        monitor.add(trace) if source == "kernel" else monitor.add_own(trace, None, could_be_elastic=True)
    assert [(each.item.cause, each.item.count) for each in monitor.incidents.of_job(None)] == [("memlock", 1)]
