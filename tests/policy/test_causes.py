import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdmad.policy.causes import DeviceLimits, cause_of
from rdmad.policy.fair_table import FairTable
from rdmad.protocol.traces import Trace

DEVICE = DeviceLimits(max_qp=100, max_qp_wr=1000, max_cqe=2000, max_srq_wr=3000, max_sge=4, max_inline=64, qps=7)


def pinning(limit_bytes, hard_limit_bytes=0):
    sizes = {"size_bytes": 4000, "needed_bytes": 8192}
    return {"pinned_bytes": 4096, "pinning": sizes | {"limit_bytes": limit_bytes, "hard_limit_bytes": hard_limit_bytes}}


def cause(call, errno, evidence, device=DEVICE):
    return cause_of(Trace(time=0, pid=1, uid=0, call=f"ibv_{call}", errno=errno, **evidence), None, device)


@pytest.mark.parametrize(
    ("call", "errno", "evidence", "expected"),
    [
        ("reg_mr", "ENOMEM", pinning(12_287), ("memlock", 12_287, 4096)),
        ("reg_mr", "EPERM", pinning(0), ("memlock", 0, 4096)),
        ("create_qp", "ENOMEM", pinning(8192), ("memlock", 8192, 4096)),
        ("reg_mr", "ENOMEM", pinning(12_288), ("unknown", None, None)),
        ("reg_mr", "ENOMEM", pinning(None), ("unknown", None, None)),
        ("reg_mr", "EAGAIN", {}, ("unknown", None, None)),
        ("create_qp", "EINVAL", {"queues": {"send_wr": 1001}}, ("device_limit", 1000, None)),
        ("create_qp", "EINVAL", {"queues": {"send_wr": 1, "sge": 5}}, ("device_limit", 4, None)),
        ("create_cq", "EINVAL", {"queues": {"recv_wr": 2001}}, ("device_limit", 2000, None)),
        ("create_srq", "EINVAL", {"queues": {"recv_wr": 3001}}, ("device_limit", 3000, None)),
        ("create_qp", "EINVAL", {"queues": {"send_wr": 16, "inline": 65}}, ("inline_unsupported", 64, None)),
        # Libraries try these to learn what a device can do.
        ("create_qp", "EINVAL", {"queues": {"send_wr": 1, "recv_wr": 1, "inline": 65}}, None),
        ("create_qp", "EINVAL", {"queues": {"send_wr": 1000}}, None),
        ("create_srq", "EOPNOTSUPP", {}, None),
        ("reg_mr", "EFAULT", pinning(0), None),
    ],
)
def test_a_cause_is_named_only_where_the_evidence_shows_it(call, errno, evidence, expected):
    found = cause(call, errno, evidence)
    assert (found and (found.reason, found.limit_value, found.limit_used)) == expected


def test_a_full_device_and_one_whose_limits_are_not_known():
    assert cause("create_qp", "ENOMEM", {}, DEVICE._replace(qps=100)).reason == "qp_count"
    assert cause("create_qp", "EINVAL", {"queues": {"send_wr": 1 << 30, "inline": 999}}, DeviceLimits()) is None


def test_a_hard_limit_with_room_is_pointed_out():
    fixes = [cause("reg_mr", "ENOMEM", pinning(0, hard)).fix for hard in (None, 12_288, 12_287)]
    assert ["ulimit -l hard" in fix for fix in fixes] == [True, True, False]


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40)), max_size=200))
def test_nobody_is_pushed_out_of_a_fair_share(puts):
    table, owners = FairTable(9), {}
    for owner, key in puts:
        owners[key] = owner
        if (evicted := table.put(owner, key, key)) is not None:
            assert list(owners.values()).count(owners[evicted]) > 3
            del owners[evicted]
        assert set(table) == set(owners) and len(table) <= 9
