"""The decoder, on what two real libraries have sent. The DEVX commands are made up, from mlx5's source."""

import errno
import struct
from ipaddress import IPv6Address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdmad.root import records, uverbs
from tests.support.records import captured, changed, ring_of, trace_of


@pytest.mark.parametrize("version", [44, 65])
def test_each_failed_call_of_a_real_library_is_read_with_its_figures(version):
    def brief(trace):
        figures = trace.pinning.size_bytes if trace.pinning else trace.queues and tuple(dict(trace.queues).values())[:4]
        return trace.call.removeprefix("ibv_"), errno.errorcode.get(trace.errno), figures

    assert [brief(trace_of(each)) for each in captured(version)] == [
        ("query_device", "ENOSPC", None),
        ("open_device", None, None),
        ("reg_mr", "EFAULT", 12_345),
        ("create_cq", "EINVAL", (0, 40_001, 0, 0)),
        ("create_cq", "EINVAL", (0, 40_002, 0, 0)),
        ("resize_cq", "EINVAL", (0, 40_003, 0, 0)),
        ("create_qp", "EINVAL", (2_000_001, 2_000_002, 4, 55)),
        ("create_qp", "EINVAL", (2_000_011, 2_000_002, 4, 55)),
        ("create_srq", "EINVAL", (0, 2_000_003, 2, 0)),
        ("modify_qp", "ENODATA", None),
        ("create_ah", "ENODATA", None),
        ("destroy_cq", "EBUSY", None),
        ("dealloc_pd", "EBUSY", None),
    ]


@pytest.mark.parametrize("version", [44, 65])
def test_each_path_of_a_real_library_is_read_and_so_is_its_end(version):
    traces = records.Records(lambda number: "rxe0").traces_of(ring_of(version), 0)
    paths = [(each.call, each.errno, *dict(each.path).values()) for each in traces if each.path]
    peer = IPv6Address("::ffff:192.0.2.9")
    assert paths == [
        ("ibv_modify_qp", errno.ENODATA, 1, 77, peer, 0, 1024),
        ("ibv_create_ah", errno.ENODATA, 1, 77, peer, 0, None),
        ("ibv_modify_qp", None, 1, 1, peer, 0, 1024),
    ]
    assert [dict(each.retries) for each in traces if each.retries] == [{"timeout": 17, "retry_cnt": 5}]
    assert [each.count for each in traces if each.stops_qp] == [1]
    assert (traces[-1].call, traces[-1].wait_status, traces[-1].command) == ("exit", 0, "verbs_user")
    assert {each.queues.is_rc for each in traces if each.queues} == {True}


def test_many_qps_to_a_thousand_peers_become_a_bounded_number_of_traces():
    *start, payload = records.NOTE.unpack(captured(65, notes=True)[1])
    notes = [records.NOTE.pack(*start, payload[:14] + at.to_bytes(2) + payload[16:]) for at in range(1000)]
    reader = records.Records(str)
    reader.traces_of(captured(65)[1], 0)
    traces = reader.traces_of(b"".join(notes) * 20, 0)
    assert (len(traces), sum(each.count for each in traces)) == (records.MAX_PEERS_OF_PROCESS + 1, 20_000)


def mailbox(opcode, *fields):
    """Each field is its place and its width in bits, as mlx5_ifc.h gives them, and its value."""
    bits = opcode << 1024 - 16
    for place, width, value in fields:
        bits |= value << 1024 - place - width
    return bits.to_bytes(128)


QPC = 0xC0
ADS = QPC + 0xC0


def test_a_qp_that_is_connected_through_devx_has_its_path():
    gid = IPv6Address("::ffff:10.1.2.3")
    on_roce = (QPC + 0x40, 3, 5), (ADS + 0x48, 8, 3), (ADS + 0x80, 128, int(gid)), (ADS + 0x128, 8, 2)
    assert tuple(dict(uverbs.devx_modify(mailbox(0x503, *on_roce)).path).values()) == (2, 3, gid, 0, 4096)
    assert uverbs.devx_modify(mailbox(0x503, (ADS + 0x30, 16, 77))).path.peer == "LID 77"
    assert uverbs.devx_modify(mailbox(0x503)).path is None
    assert uverbs.devx_modify(mailbox(0x504, (ADS + 0x40, 5, 18))).retries.timeout == 18
    assert uverbs.devx_modify(mailbox(0x507)).stops_qp


def devx_create(driver, answer_flags):
    """CREATE_QP, which the firmware answers with status 8."""
    table = b"".join(uverbs.ATTRIBUTE.pack(*each, bytes(8)) for each in [(0x1001, 272, 1), (0x1002, 16, answer_flags)])
    payloads = [struct.pack(">H126x", 0x500), struct.pack(">B3xI120x", 8, 0x2C4154)]
    return uverbs.decode(uverbs.HEADER.pack(0x1001, 0x1000, 2, driver), table, payloads)


def test_a_devx_command_has_its_opcode_and_the_answer_only_if_the_kernel_wrote_one():
    answered, unanswered = devx_create(1, 3), devx_create(1, 1)
    assert (answered.call, dict(answered.firmware)) == (
        "mlx5dv_devx_obj_create",
        {"opcode": 0x500, "status": 8, "syndrome": 0x2C4154},
    )
    assert dict(unanswered.firmware) == {"opcode": 0x500, "status": None, "syndrome": None}


def test_another_drivers_own_command_is_not_taken_for_devx():
    assert devx_create(17, 3) == uverbs.Command("driver_object")


_COMMAND_BYTES = uverbs.HEADER.size + records.MAX_ATTRIBUTES * uverbs.ATTRIBUTE.size + 4 * records.MAX_PAYLOAD_BYTES


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.sampled_from(captured(65)), st.dictionaries(st.integers(0, _COMMAND_BYTES - 1), st.integers(0, 255)))
def test_whatever_a_caller_has_in_its_memory_gives_a_trace(data, damage):
    record = records.Record(*records.RECORD.unpack_from(data))
    command = bytearray(record.header + record.attributes + record.payloads)
    for at, byte in damage.items():
        command[at] = byte
    header, attributes, payloads = struct.unpack(
        f"{len(record.header)}s{len(record.attributes)}s{len(record.payloads)}s", command
    )
    assert trace_of(changed(data, header=header, attributes=attributes, payloads=payloads)).command == "verbs_user"
