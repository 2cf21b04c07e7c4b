"""Each check, on a tree where it must fire and on one where it must not."""

import shutil
from pathlib import Path

import pytest

from rdmad.diagnosis import runner
from rdmad.monitor import host_readers
from rdmad.monitor.host_readers import Roots
from rdmad.monitor.readings import Readings
from rdmad.protocol.traces import Hardware
from tests.support.health import (
    DOWN,
    GPU,
    INFINIBAND,
    brief,
    found_in,
    judge,
    node_of,
    write_adapter,
    write_bridge,
    write_function,
)
from tests.support.sysfs import write_device, write_tree

CAPTURED = Path(__file__).parents[3] / "shared/sysfs"
NO_GID = [(0, "::", None)]
IB_GID = [(0, "fe80::11:2233", "IB/RoCE v1")]


async def test_a_check_that_fails_costs_only_itself(tmp_path):
    node = await node_of(write_device(tmp_path, "a", **DOWN).parents[2])
    broken = runner.CHECKS[0]._replace(name="broken", rule=lambda node: 1 / 0)
    findings, left_out = runner.run(node, [broken, *runner.CHECKS])
    assert (brief(findings), [each.check for each in left_out]) == (["failure port_down a/1"], ["broken"])


@pytest.mark.parametrize(
    "config",
    [
        "doctor = {expect_ports = 8, expect_rate_gbps = 200}",
        "doctor = {expect_ports = 8}",
        'doctor.port = [{name = "mlx5_ib*", count = 8, rate_gbps = 200}]',
        'doctor.port = [{name = "mlx5_ib*/1"}]',
    ],
)
async def test_a_dead_rail_is_named_and_the_front_end_is_not_blamed(tmp_path, config):
    for number in range(8):
        rail = write_device(tmp_path, f"mlx5_ib{number}", IB_GID, **INFINIBAND)
    write_device(tmp_path, "mlx5_an0", NO_GID, **{"ports/1/rate": "40 Gb/sec (4X QDR)"})
    assert await found_in(tmp_path, config) == ["warning gid_missing mlx5_an0/1"]
    write_tree(rail, {"ports/1/state": "2: INIT"})
    failures = [each for each in await found_in(tmp_path, config) if each.startswith("failure")]
    assert failures[0].startswith("failure ports_missing")
    assert failures[1:] == ["failure port_down mlx5_ib7/1"]


async def test_ports_by_name_and_the_severity_of_a_finding(tmp_path):
    write_device(tmp_path, "a")
    write_device(tmp_path, "spare", **DOWN)
    assert await found_in(tmp_path, 'doctor.port = [{name = "a", rate_gbps = 100}]') == []
    assert await found_in(tmp_path, 'doctor.port = [{name = "a", rate_gbps = 200}]') == ["failure port_slow a/1"]
    assert await found_in(tmp_path, 'doctor.port = [{name = "b"}]') == ["failure ports_missing b"]
    assert await found_in(tmp_path, 'doctor.severity = {port_down = "failure"}') == ["failure port_down spare/1"]
    both = 'doctor.severity = {port_down = "failure", "port_down:spare/1" = "warning"}'
    assert await found_in(tmp_path, both) == ["warning port_down spare/1"]


async def test_an_empty_gid_table_fails_only_where_no_other_port_is_usable(tmp_path):
    write_device(tmp_path, "vf", NO_GID, **{"device/physfn/vendor": "0x15b3"})
    assert await found_in(tmp_path) == []
    write_device(tmp_path, "a", NO_GID)
    assert await found_in(tmp_path) == ["failure gid_missing a/1"]
    write_device(tmp_path, "b")
    assert await found_in(tmp_path) == ["warning gid_missing a/1"]


@pytest.mark.parametrize("state", ["1: DOWN", "2: INIT"])
async def test_a_port_with_its_link_up_under_a_manager_is_not_sent_to_the_cable_or_to_opensm(tmp_path, state):
    folder = write_device(tmp_path, "vf", IB_GID, **INFINIBAND, **{"ports/1/state": state})
    (finding,) = judge(await node_of(tmp_path))
    assert "GUID" in finding.fix and "cable" not in finding.fix and "opensm" not in finding.fix
    write_tree(folder, {"ports/1/sm_lid": "0x0"})
    assert ("opensm" if "INIT" in state else "cable") in judge(await node_of(tmp_path))[0].fix


@pytest.mark.parametrize("state", ["1: DOWN", "4: ACTIVE"])
async def test_devices_of_hundreds_of_ports_give_a_few_lines(tmp_path, state):
    for name in ("ecpf0", "ecpf1"):
        ports = write_device(tmp_path, name, NO_GID, **{"ports/1/state": state}) / "ports"
        for number in range(2, 257):
            (ports / str(number)).symlink_to("1")
    write_device(tmp_path, "a")
    write_device(tmp_path, "b")
    assert await found_in(tmp_path) == ["warning port_down ecpf0", "warning port_down ecpf1"] * ("DOWN" in state)


async def test_a_gid_at_another_index(tmp_path):
    for name in "ab":
        write_device(tmp_path, name, [(3, "::ffff:10.0.0.1", "RoCE v2")])
    write_device(tmp_path, "c", [(3, "::ffff:10.0.0.1", "RoCE v2"), (5, "::ffff:10.1.0.1", "RoCE v2")])
    assert await found_in(tmp_path) == []
    write_device(tmp_path, "d", [(4, "::ffff:10.0.0.1", "RoCE v2")])
    assert await found_in(tmp_path) == ["warning gid_index_differs d/1"]


async def test_firmware_is_compared_among_like_boards(tmp_path):
    for name, board, version in (("a", "MT_1", "28.1"), ("b", "MT_1", "28.1"), ("other", "MT_2", "22.4")):
        write_device(tmp_path, name, board_id=board, fw_ver=version)
    assert await found_in(tmp_path) == []
    write_device(tmp_path, "c", board_id="MT_1", fw_ver="28.0")
    assert await found_in(tmp_path) == ["warning firmware_mixed c"]


def link(which, lanes, speed):
    return {f"{which}_link_width": lanes, f"{which}_link_speed": f"{speed} GT/s PCIe" if speed else "Unknown"}


@pytest.mark.parametrize(
    ("now", "slot", "words"),
    [
        ((16, 32.0), (16, 32.0), None),
        ((8, 2.5), (16, 32.0), "x8 Gen1, which carries 16 Gb/s"),
        ((16, 16.0), (16, 16.0), None),
        ((8, 8.0), (8, 8.0), "Its slot has only x8 Gen3"),
        ((0, None), (16, 32.0), None),
    ],
    ids=["full", "trained down", "a lesser slot that carries the port", "one that does not", "unknown"],
)
async def test_the_pcie_link(tmp_path, now, slot, words):
    write_function(tmp_path, "00:01.0", **link("max", *slot))
    write_adapter(tmp_path, "a", "00:01.0", "01:00.0", **link("max", 16, 32.0), **link("current", *now))
    assert [(each.id, words in each.evidence) for each in judge(await node_of(tmp_path))] == [
        ("pcie_degraded", True)
    ] * bool(words)


@pytest.mark.parametrize(
    ("file", "text", "fires"),
    [
        ("correctable", "RxErr 12\nTOTAL_ERR_COR 12", False),
        ("correctable", "TOTAL_ERR_COR 5000", True),
        ("fatal", "DLP 0\nTOTAL_ERR_FATAL 0", False),
        ("nonfatal", "TOTAL_ERR_NONFATAL 1", True),
    ],
)
async def test_pcie_errors(tmp_path, file, text, fires):
    write_adapter(tmp_path, "a", "00:01.0", **{f"aer_dev_{file}": text})
    assert await found_in(tmp_path) == ["warning pcie_errors a"] * fires


@pytest.fixture
def switch(tmp_path):
    """With an adapter, a GPU and a disk behind it."""
    way = ("00:01.0", "01:00.0")
    write_adapter(tmp_path, "a", *way, "02:00.0", "03:00.0")
    write_function(tmp_path, *way, "02:01.0", "04:00.0", **GPU)
    write_tree(tmp_path, {"module/nvidia_peermem/version": "1"})
    return way


@pytest.mark.parametrize(
    ("below", "control", "fires"),
    [
        (["02:01.0"], 0x1D, True),
        (["02:00.0"], 0x04, True),
        (["02:01.0"], 0x11, False),
        (["02:02.0"], 0x1D, False),
        (None, 0x1D, False),
    ],
    ids=["the GPU's port", "the adapter's", "on, with no redirection", "another port", "the root port"],
)
async def test_acs_counts_only_between_an_adapter_and_a_gpu(tmp_path, switch, below, control, fires):
    write_bridge(tmp_path, *([*switch, *below] if below else switch[:1]), acs_control=control)
    assert await found_in(tmp_path) == ["warning acs_enabled a"] * fires


async def test_without_privilege_acs_is_left_out_unless_rdmad_root_has_read_it(tmp_path, switch):
    write_bridge(tmp_path, *switch, "02:01.0", acs_control=0x1D, size_bytes=64)
    node = await node_of(tmp_path)
    assert [each.check for each in runner.run(node).left_out] == [
        "ACS",
        "the kernel's log",
    ]
    node.hardware = Hardware(redirecting_bridges=["0000:02:01.0"])
    assert brief(judge(node)) == ["warning acs_enabled a"]


@pytest.mark.parametrize(
    ("files", "kernel", "fires"),
    [
        ({"module/nvidia/taint": "POE"}, "6.8.0", True),
        ({"module/nvidia/taint": "POE", "module/nvidia_peermem/version": "1"}, "5.4.0", False),
        ({"module/nvidia/taint": "OE"}, "5.15.0-91-generic", False),
        ({"module/nvidia/taint": "OE"}, "5.4.0", True),
    ],
)
async def test_a_gpu_needs_peer_memory_or_dma_buf(tmp_path, files, kernel, fires):
    write_adapter(tmp_path, "a", "00:01.0")
    write_function(tmp_path, "00:02.0", **GPU)
    node = await node_of(
        write_tree(tmp_path, files), proc=write_tree(tmp_path / "proc", {"sys/kernel/osrelease": kernel})
    )
    assert brief(judge(node)) == ["warning peer_memory_missing host"] * fires


async def after_a_minute(root, before, after):
    """The findings once the counters have gone from these values to those."""
    write_device(root, "a", **before)
    node, readings = await node_of(root), Readings(Roots(root))
    await readings.take(node)
    for counted in readings.counters.values():
        counted.read_at = counted.first_read_at = counted.read_at - 60
    write_device(root, "a", **after)
    await readings.take(node)
    node.counters = readings.counters
    return [f"{each.id} {each.subject} {each.scope}" for each in judge(node)]


@pytest.mark.parametrize(
    ("file", "harmless", "harmful", "found"),
    [
        ("ports/1/counters/symbol_error", 120, 121, "errors_rising a/1 node"),
        ("ports/1/counters/local_link_integrity_errors", 0, 1, "errors_rising a/1 node"),
        ("ports/1/counters/port_rcv_errors", 500, 700, "errors_rising a/1 node"),
        ("ports/1/hw_counters/ip4InDiscards", 5000, 7000, "errors_rising a/1 node"),
        ("ports/1/hw_counters/rx_roce_errors", 500, 700, "errors_rising a/1 node"),
        ("hw_counters/RxICrcErr,32", 100, 200, "errors_rising a node"),
        ("hw_counters/rq_num_lle", 500, 700, "errors_rising a job"),
        ("ports/1/hw_counters/req_transport_retries_exceeded", 0, 1, "errors_rising a/1 job"),
        ("ports/1/hw_counters/rnr_nak_retry_err", 500, 700, "errors_rising a/1 job"),
        ("ports/1/hw_counters/SomeNewVendorsErrs", 500, 700, "errors_rising a/1 job"),
        ("ports/1/counters/link_downed", 2, 3, "link_flapping a/1 node"),
        ("ports/1/hw_counters/rp_cnp_handled", 50_000, 70_000, "congested a/1 node"),
        ("ports/1/hw_counters/RxECNMrkd", 50_000, 70_000, "congested a/1 node"),
        ("ports/1/hw_counters/roce_adp_retrans", 500, 700, "congested a/1 node"),
        ("ports/1/counters/port_xmit_wait", 5_000_000, 7_000_000, "congested a/1 node"),
    ],
)
async def test_counters_that_rise(tmp_path, file, harmless, harmful, found):
    assert await after_a_minute(tmp_path, {file: 2}, {file: 2 + harmless}) == []
    assert await after_a_minute(tmp_path, {file: 2}, {file: 2 + harmful}) == [found]
    assert await after_a_minute(tmp_path, {file: 2 + harmful}, {file: 1}) == [], "a reset is no rise"


async def test_waits_are_judged_against_the_traffic(tmp_path):
    files = ("ports/1/counters/port_xmit_wait", "ports/1/counters/port_xmit_data")
    assert await after_a_minute(tmp_path, dict.fromkeys(files, 0), dict(zip(files, (10**9, 10**11), strict=True))) == []


@pytest.mark.parametrize(("name", "ceiling"), [("symbol_error", 65_535), ("link_downed", 255)])
async def test_a_counter_at_its_ceiling_is_a_warning_and_a_few_old_errors_are_none(tmp_path, name, ceiling):
    few, full = ({f"ports/1/counters/{name}": value} for value in (9, ceiling))
    assert await after_a_minute(tmp_path, few, few) == []
    assert await after_a_minute(tmp_path, full, full) == ["counter_saturated a/1 node"]


@pytest.mark.parametrize(("free", "fires"), [("90000 9000 900 90 1 0", True), ("900 900 900 900 900 900", False)])
async def test_fragmented_memory(tmp_path, free, fires):
    proc = write_tree(tmp_path / "proc", {"buddyinfo": f"Node 0, zone   Normal  {free}"})
    node = await node_of(write_device(tmp_path, "a").parents[2], proc=proc)
    assert brief(judge(node)) == ["warning memory_fragmented host"] * fires


VERBS = {"class/infiniband_verbs/uverbs0/ibdev": "a", "dev/infiniband/uverbs0": ""}


@pytest.mark.parametrize(
    ("files", "mode", "listed", "found"),
    [
        (VERBS, 0o666, {4}, []),
        ({"dev/infiniband/uverbs0": ""}, 0o666, set(), ["failure module_missing ib_uverbs"]),
        (VERBS, 0o666, set(), ["failure provider_missing a"]),
        (VERBS, 0o666, None, ["failure provider_missing libibverbs"]),
        (VERBS, 0o600, {4}, ["warning device_permission uverbs0"]),
        (
            VERBS | {"bus/pci/devices/0000:05:00.0/class": "0x020700"},
            0o666,
            {4},
            ["warning module_missing 0000:05:00.0"],
        ),
        (VERBS | {"module/ib_core/parameters/netns_mode": "N"}, 0o666, {4}, ["warning netns_exclusive host"]),
    ],
)
async def test_software(tmp_path, monkeypatch, files, mode, listed, found):
    write_device(write_tree(tmp_path, files), "a")
    (tmp_path / "dev/infiniband/uverbs0").chmod(mode)
    monkeypatch.setattr(host_readers, "indexes_with_provider", lambda: listed)
    node = await node_of(tmp_path, index=4, dev=tmp_path / "dev")
    assert [each.replace(f"{tmp_path}/dev/infiniband/", "") for each in brief(judge(node))] == found


# What is there is true of each: see the files that the findings name.
TRUE_OF_CAPTURED = {
    "hwloc-mlx4": [],
    "node_exporter": ["warning counter_saturated mlx4_0/1"],
    "procfs": [],
    "rdma_exporter-basic": ["warning port_down mlx5_0/2"],
    "rdma_exporter-efa": [],
}


@pytest.mark.outside_data
@pytest.mark.skipif(not CAPTURED.is_dir(), reason=f"the captured sysfs trees are not in {CAPTURED}")
@pytest.mark.parametrize("tree", TRUE_OF_CAPTURED)
async def test_captured_trees_give_no_false_finding(tree):
    node, readings = await node_of(CAPTURED / tree), Readings(Roots(CAPTURED / tree))
    await readings.take(node)
    node.counters = readings.counters
    assert node.devices and brief(judge(node)) == TRUE_OF_CAPTURED[tree]


async def after_change(root, config, change):
    past = (await node_of(root, config)).past
    change()
    node = await node_of(root, config)
    past.observe(node.devices, node.now)
    node.past = past
    return [f"{each.severity} {each.id} {each.subject}" for each in judge(node) if each.scope == "node"]


@pytest.mark.parametrize(
    ("config", "severity"),
    [
        ("doctor.expect_ports = 1", "failure"),
        ("doctor = {expect_ports = 1, expect_rate_gbps = 100}", "warning"),
        ('doctor.port = [{name = "rail"}]', "warning"),
    ],
)
async def test_the_loss_of_a_port_that_the_config_does_not_need_is_a_warning(tmp_path, config, severity):
    write_device(tmp_path, "rail")
    front = write_device(tmp_path, "front", **{"ports/1/rate": "40 Gb/sec (4X QDR)"})
    assert await after_change(tmp_path, config, lambda: write_tree(front, DOWN)) == [f"{severity} port_lost front/1"]


async def test_a_virtual_function_neither_fails_the_node_nor_stands_in_for_a_rail(tmp_path):
    rail = write_device(tmp_path, "mlx5_0")
    function = write_device(tmp_path, "mlx5_1", **{"device/physfn/vendor": "0x15b3"})
    assert await after_change(tmp_path, 'doctor.port = [{name = "mlx5_*"}]', lambda: write_tree(function, DOWN)) == []
    write_tree(function, {"ports/1/state": "4: ACTIVE"})
    write_tree(rail, DOWN)
    assert "failure port_down mlx5_0/1" in await found_in(tmp_path, 'doctor.port = [{name = "mlx5_*", count = 1}]')


async def test_functions_that_form_a_bond_are_not_lost(tmp_path):
    guids = {"mlx5_0": "b83f:d203:00a1:7c4e", "mlx5_1": "b83f:d203:00a1:7c4f", "mlx5_2": "b83f:d203:00a1:9d00"}
    folders = [write_device(tmp_path, name, node_guid=guid) for name, guid in guids.items()]

    def bond():
        for folder in folders:
            shutil.rmtree(folder)
        write_device(tmp_path, "mlx5_bond_0", node_guid=guids["mlx5_0"])

    assert await after_change(tmp_path, "", bond) == ["failure port_lost mlx5_2"]
