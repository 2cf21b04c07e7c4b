import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import eventually
from tests.support.sysfs import write_device, write_tree

CAPTURED = Path(__file__).parents[3] / "shared/sysfs"
needs_captured_trees = pytest.mark.skipif(
    not CAPTURED.is_dir(), reason=f"the captured sysfs trees are not in {CAPTURED}"
)


def samples(text, prefix):
    families = text_string_to_metric_families(text)
    found = [each for family in families for each in family.samples if each.name.startswith(prefix)]
    return {(each.name, tuple(sorted(each.labels.items()))): each.value for each in found}


@pytest.mark.outside_data
@needs_captured_trees
def test_the_samples_are_node_exporters(start_daemon):
    tree = CAPTURED / "node_exporter"
    daemon = start_daemon('metrics.port_prefix = "node_infiniband_"', "--sysfs", tree, simulate=False)
    expected = samples((tree / "expected.prom").read_text(), "node_")
    assert len(expected) == 51
    assert samples(daemon.get("/metrics"), "node_") == expected


@pytest.mark.outside_data
@needs_captured_trees
@pytest.mark.parametrize("name", ["hwloc-mlx4", "procfs", "rdma_exporter-basic", "rdma_exporter-efa"])
def test_every_counter_of_a_captured_tree_becomes_one_sample(start_daemon, name):
    daemon = start_daemon("", "--sysfs", CAPTURED / name, simulate=False)
    files = [each for each in (CAPTURED / name).rglob("*counters*/*") if each.read_text().strip().isdigit()]
    found = samples(daemon.get("/metrics"), "rdmad_infiniband_")
    assert sum(metric.endswith(("_total", "lifespan_seconds")) for metric, _ in found) == len(files) > 0
    devices = daemon.get("/v1/devices")["items"]
    assert sum(len(each["ports"]) for each in devices) == len(
        list((CAPTURED / name).glob("class/infiniband/*/ports/*"))
    )
    assert not any(each["usable"] for each in devices)


def test_one_bad_file_costs_one_sample(start_daemon, tmp_path):
    counters = {"VL15_dropped": None, "port_rcv_data": 5, "symbol_error": "N/A (no PMA)"}
    write_device(
        tmp_path,
        "mlx5_0",
        board_id='a "board"\\',
        **{f"ports/1/counters/{key}": text for key, text in counters.items()},
    )
    write_device(
        tmp_path, "irdma0", **{"ports/1/state": "1: DOWN", "ports/1/rate": None, "ports/1/hw_counters/ip4InOctets": 7}
    )
    write_device(tmp_path, "mlx5_bond_0", **{"ports/1/rate": "200 Gb/sec (2X NDR)"})
    (tmp_path / "class/infiniband/scif0").symlink_to("nowhere")
    daemon = start_daemon("", "--sysfs", tmp_path, simulate=False)

    def port_metric(name, **labels):
        return daemon.metric(f"rdmad_infiniband_{name}", **labels)

    assert [daemon.metric("rdmad_sysfs_read_errors_total", device="mlx5_0") for _ in range(2)] == [1, 2]
    assert (port_metric("vl15_dropped_total"), port_metric("symbol_error_total")) == (None, None)
    assert port_metric("port_data_received_bytes_total") == 20
    assert port_metric("hw_counter_total", device="irdma0", port="1", counter="ip4InOctets") == 7
    assert (port_metric("info", board_id=""), port_metric("info", board_id='a "board"\\')) == (2, 1)
    assert port_metric("rate_bytes_per_second", device="irdma0") is None
    assert port_metric("rate_bytes_per_second", device="mlx5_bond_0") == 25e9
    ports = {
        each["name"]: [(port["state"], port["rate_gbps"]) for port in each["ports"]]
        for each in daemon.get("/v1/devices")["items"]
    }
    assert ports == {"irdma0": [("down", None)], "mlx5_0": [("active", 100)], "mlx5_bond_0": [("active", 200)]}


def test_an_excluded_device_is_never_read(tmp_path):
    for name in ("wanted", "vf_7"):
        write_device(tmp_path, name, **{"ports/1/counters/link_downed": 1})
    code = """
import asyncio, pathlib, sys
from rdmad.api.service import Service
from rdmad.config.settings import Config
from tests.support.scrapes import scrape
sys.addaudithook(lambda event, given: event in ("open", "os.listdir") and print(given[0]))
async def main():
    service = Service(Config(devices={"exclude": ["vf_*"]}), simulate=False, captured_sysfs=pathlib.Path(sys.argv[1]))
    await service.run_until(service.ready)
    print(await scrape(service))
asyncio.run(main())
"""
    touched = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert "wanted/ports/1/counters" in touched
    assert "vf_7" not in touched


def test_a_stuck_device_is_marked_stale_and_threads_do_not_pile_up(start_daemon, tmp_path):
    for name in ("a_stuck", "b_well"):
        write_device(tmp_path, name, **{"ports/1/counters/link_downed": 1})
    hanging = tmp_path / "class/infiniband/a_stuck/ports/1/counters/symbol_error"
    os.mkfifo(hanging)
    daemon = start_daemon("", "--sysfs", tmp_path, simulate=False)
    threads = []
    for _ in range(20):
        found = samples(daemon.get("/metrics"), "rdmad_")
        assert [found["rdmad_device_stale", (("device", name),)] for name in ("a_stuck", "b_well")] == [1, 0]
        assert [labels[0][1] for name, labels in found if "link_downed" in name] == ["b_well"]
        threads.append(len(list(Path(f"/proc/{daemon.process.pid}/task").iterdir())))
    assert max(threads) <= threads[0] + 3
    with hanging.open("w"):
        hanging.unlink()
    write_tree(hanging.parent, {"symbol_error": 3})
    eventually(lambda: daemon.metric("rdmad_device_stale") == 0)


def test_a_stuck_device_does_not_hold_up_a_stop(start_daemon, tmp_path):
    os.mkfifo(write_device(tmp_path, "stuck", **{"ports/1/counters/link_downed": 1}) / "ports/1/counters/symbol_error")
    daemon = start_daemon("", "--sysfs", tmp_path, simulate=False)
    assert daemon.metric("rdmad_device_stale") == 1
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0


def test_monitor_only_takes_nothing_and_the_second_address_serves_only_metrics(start_daemon):
    daemon = start_daemon('monitor_only = true\nhttp.metrics_listen = "127.0.0.1:0"')
    assert "monitor only" in daemon.open()["detail"]
    assert daemon.get("/v1/pool")["reserve_bytes"] == 0
    daemon.address = re.search(r"metrics are also on http://(\S+)/metrics", daemon.log)[1]
    assert [daemon.request("GET", path).status for path in ("/metrics", "/healthz", "/v1/holders", "/")] == [
        200,
        200,
        404,
        404,
    ]


def test_holders_names_cannot_make_the_series_grow(start_daemon):
    daemon = start_daemon()
    for number in range(100):
        daemon.open(holder=f'"\n{number}', block_size=64)
    assert len(samples(daemon.get("/metrics"), "rdmad_pool_holder")) == 20
