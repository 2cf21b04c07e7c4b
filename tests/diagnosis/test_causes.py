from errno import errorcode

import pytest

from rdmad.diagnosis.causes.cause import DeviceLimits, Failure, Way
from rdmad.diagnosis.classifier import call_of, classify, detail_of, refusal_of
from rdmad.protocol.devices import Gid, Port
from rdmad.protocol.traces import Trace

DEVICE = DeviceLimits(max_qp=100, max_qp_wr=1000, max_cqe=2000, max_srq_wr=3000, max_sge=4, max_inline=64, qps=7)


def pinning(limit_bytes, hard_limit_bytes=0):
    sizes = {"size_bytes": 4000, "needed_bytes": 8192}
    return {"pinned_bytes": 4096, "pinning": sizes | {"limit_bytes": limit_bytes, "hard_limit_bytes": hard_limit_bytes}}


def cause(call, errno, evidence, device=DEVICE):
    return classify(Failure(Trace(time=0, pid=1, uid=0, call=f"ibv_{call}", errno=errno, **evidence), None, device))


@pytest.mark.parametrize(
    ("call", "errno", "evidence", "expected"),
    [
        ("reg_mr", "ENOMEM", pinning(12_287), ("memlock", 12_287, 4096)),
        ("reg_mr", "EPERM", pinning(0), ("memlock", 0, 4096)),
        ("create_qp", "ENOMEM", pinning(8192), ("memlock", 8192, 4096)),
        ("reg_mr", "ENOMEM", pinning(12_288), ("unknown", None, None)),
        ("reg_mr", "ENOMEM", pinning(None), ("unknown", None, None)),
        ("reg_mr", "EAGAIN", {}, ("cgroup_limit", None, None)),
        ("create_qp", "EINVAL", {"queues": {"send_wr": 1001}}, ("device_limit", 1000, None)),
        ("create_qp", "EINVAL", {"queues": {"send_wr": 1, "sge": 5}}, ("device_limit", 4, None)),
        ("create_cq", "EINVAL", {"queues": {"recv_wr": 2001}}, ("device_limit", 2000, None)),
        ("create_srq", "EINVAL", {"queues": {"recv_wr": 3001}}, ("device_limit", 3000, None)),
        ("create_qp", "EINVAL", {"queues": {"send_wr": 16, "inline": 65}}, ("inline_unsupported", 64, None)),
        # Libraries try these to learn what a device can do.
        ("create_qp", "EINVAL", {"queues": {"send_wr": 1, "recv_wr": 1, "inline": 65}}, None),
        ("create_qp", "EINVAL", {"queues": {"send_wr": 1000}}, None),
        ("create_srq", "EOPNOTSUPP", {}, None),
        ("query_device", "ENOSPC", {}, None),
        ("alloc_dm", "ENOMEM", {}, None),
        ("reg_mr", "EFAULT", pinning(0), ("not_registrable", None, None)),
    ],
)
def test_a_cause_is_named_only_where_the_evidence_shows_it(call, errno, evidence, expected):
    found = cause(call, errno, evidence)
    assert (found and (found.cause.name, found.evidence.limit_value, found.evidence.limit_used)) == expected


def test_a_full_device_and_one_whose_limits_are_not_known():
    assert cause("create_qp", "ENOMEM", {}, DEVICE._replace(qps=100)).cause.name == "qp_count"
    assert cause("create_qp", "EINVAL", {"queues": {"send_wr": 1 << 30, "inline": 999}}, DeviceLimits()) is None


def test_run_is_advised_only_where_it_can_help_and_a_cq_names_libfabrics_setting():
    rc, other = (
        cause("create_qp", "EINVAL", {"queues": {"send_wr": 1001, "is_rc": each}}).fix for each in (True, False)
    )
    assert "rdmactl run" in rc and "cannot help if it uses UCX" in rc and "rdmactl run" not in other
    assert "FI_UNIVERSE_SIZE" in cause("create_cq", "EINVAL", {"queues": {"recv_wr": 2001}}).fix


GIDS = [Gid(index=0, address="fe80::1", type="roce_v2"), Gid(index=3, address="::ffff:10.0.0.1", type="roce_v2")]
WAY = Way(Port(number=1, state="active", link_layer="ethernet", mtu=1024, gids=GIDS), sees_all_gids=True)
SPENT = {"call": "ibv_poll_cq", "status": 12}


@pytest.mark.parametrize(
    ("facts", "path", "way", "expected"),
    [
        ({"errno": "ENODATA"}, {"gid_index": 7}, {}, ("gid_unusable", True)),
        ({"errno": "ENODEV"}, {"gid_index": 5}, {"foreign_gids": {5}}, ("gid_unusable", True)),
        ({"errno": "EINVAL"}, {"gid_index": 5}, {"sees_all_gids": False}, ("unknown", True)),
        ({"errno": "ENETUNREACH"}, {}, {"is_down": True, "has_route": False}, ("port_down", True)),
        ({"errno": "ETIMEDOUT"}, {}, {"has_route": False}, ("no_route", False)),
        (SPENT, {"gid_index": 0, "peer_gid": "fe80::2"}, {"connected_seconds": 30}, ("gid_unusable", False)),
        (SPENT, {"gid_index": 0, "peer_gid": "fe80::2"}, {"connected_seconds": 900}, ("peer_unreachable", True)),
        (SPENT, {"mtu": 4096}, {}, ("mtu_mismatch", True)),
        (SPENT | {"status": 5}, {}, {}, None),
        ({"call": "ibv_create_ah", "errno": "EINVAL"}, {"peer_gid": "::ffff:10.0.0.1"}, {}, None),
        ({"call": "rdma_connect", "errno": "ECONNREFUSED", "status": 28}, {}, {}, None),
        ({"call": "rdma_resolve_addr", "errno": "ENODEV"}, {"peer_gid": "::ffff:127.0.0.1"}, {}, None),
    ],
)
def test_why_a_connection_failed(facts, path, way, expected):
    path = {"port": 1, "gid_index": 3, "peer_gid": "::ffff:10.0.0.2"} | path
    trace = Trace.model_validate({"time": 0, "uid": 0, "call": "ibv_modify_qp", "path": path} | facts)
    found = classify(Failure(trace, way=WAY._replace(**way)))
    assert (found and (found.cause.name, found.evidence.certain)) == expected


def test_a_hard_limit_with_room_is_pointed_out():
    fixes = [cause("reg_mr", "ENOMEM", pinning(0, hard)).fix for hard in (None, 12_288, 12_287)]
    assert ["ulimit -Hl" in fix for fix in fixes] == [True, True, False]


@pytest.mark.parametrize("stage", ["create_qp", "create_cq", "register"])
def test_the_ladder_and_the_tracer_name_the_same_cause(stage):
    for number in errorcode:
        traced = cause(call_of(stage).removeprefix("ibv_"), number, {})
        name = traced.cause.name if traced else "device_error"
        assert refusal_of(number, stage).reason == {"unknown": "no_memory", "not_registrable": "device_error"}.get(
            name, name
        )


def test_eagain_is_certain_only_with_a_cgroup_that_is_full():
    full = {"full_cgroup": {"cgroup": "/a.slice", "resource": "hca_object", "limit": 7, "used": 7}}
    assert [cause("create_qp", "EAGAIN", each).evidence.certain for each in (full, {})] == [True, False]


@pytest.mark.parametrize(("status", "found"), [(0x8, True), (0xF, True), (0x3, False)])
def test_a_devx_command_that_the_firmware_refuses(status, found):
    firmware = {"opcode": 0x500, "status": status, "syndrome": 0x2C4154}
    trace = Trace(time=0, pid=1, uid=0, call="mlx5dv_devx_obj_create", errno="EREMOTEIO", firmware=firmware)
    diagnosis = classify(Failure(trace))
    assert bool(diagnosis) == found
    if found:
        assert f"(opcode 0x500, status {status:#x}, syndrome 0x2c4154)" in detail_of(trace, diagnosis)


def test_a_holders_own_report_is_never_taken_for_a_harmless_try():
    assert [refusal_of(errno, "modify_qp").reason for errno in (12, 11)] == ["no_memory", "cgroup_limit"]
