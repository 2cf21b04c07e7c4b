"""Nodes that are judged with no config, each read from a made-up tree by the real daemon or `rdmactl health`."""

import json
import re
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from rdmad.diagnosis import snapshot
from rdmad.diagnosis.checks import errors
from rdmad.host import counters
from rdmad.monitor import port_record
from tests.diagnosis.test_checks import IB_GID
from tests.root.test_hardware import OURS, after
from tests.support import forked
from tests.support.daemon import eventually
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

NDR = INFINIBAND | {"ports/1/rate": "400 Gb/sec (4X NDR)", "board_id": "MT_1"}
UP = {"ports/1/state": "4: ACTIVE"}
CONNECTX = {"vendor": "0x15b3", "device": "0x1021"}


def write_rail(root, number, name=None, function=0, **more):
    name = name or f"mlx5_{number}"
    write_adapter(root, name, f"00:{number + 1:02x}.0", f"{0x10 + number:02x}:00.{function}", **CONNECTX)
    return write_device(root, name, IB_GID, **NDR | {"node_guid": f"0011:2233:4455:{number:02x}{function}0"} | more)


def write_rails(root, count=8):
    return [write_rail(root, number) for number in range(count)]


def health(root, *flags):
    done = forked.run("rdmactl", "health", *(["--sysfs", root] if root else []), *flags)
    return done.returncode, done.stdout.strip()


@pytest.mark.parametrize(
    ("cards", "down", "status"), [(8, 7, 1), (8, 1, 1), (8, 0, 0), (8, 4, 0), (9, 1, 0), (2, 1, 0), (3, 2, 0)]
)
def test_rails_that_are_down_beside_their_like(tmp_path, cards, down, status):
    for rail in write_rails(tmp_path, cards)[:down]:
        write_tree(rail, DOWN)
    found, line = health(tmp_path)
    assert found == status and (not status or line.startswith("port_down mlx5_0/1"))


@pytest.mark.parametrize(("cards", "slow", "status"), [(8, 1, 1), (10, 2, 0), (2, 1, 0)])
def test_a_rail_that_is_slower_than_its_like(tmp_path, cards, slow, status):
    for rail in write_rails(tmp_path, cards)[:slow]:
        write_tree(rail, {"ports/1/rate": "10 Gb/sec (4X SDR)"})
    found, line = health(tmp_path)
    assert found == status and (not status or line.startswith("port_slow mlx5_0/1: It runs at 10 Gb/s"))


@pytest.mark.parametrize(
    ("kind", "bare", "driven", "status"),
    [("0x020700", 8, 0, 1), ("0x020000", 8, 0, 1), ("0x020700", 1, 7, 1), ("0x020000", 1, 0, 0), ("0x020700", 1, 8, 0)],
)
def test_adapters_with_no_rdma_device(tmp_path, kind, bare, driven, status):
    write_rails(tmp_path, driven)
    for number in range(bare):
        write_function(tmp_path, f"{0x40 + number:02x}:00.0", **CONNECTX, **{"class": kind})
    assert health(tmp_path)[0] == status


@pytest.mark.parametrize("config", ["", "doctor.expect_ports = 8"])
def test_the_line_names_the_dead_rail_among_unused_second_ports(tmp_path, config):
    rails = write_rails(root := tmp_path / "sys")
    for number in range(8):
        write_rail(root, number, f"a_spare{number}", 1, **DOWN)
    (path := tmp_path / "rdmad.toml").write_text(config)
    assert health(root, "--config", path)[0] == 0
    write_tree(rails[5], DOWN)
    assert health(root, "--config", path)[1].startswith("port_down mlx5_5/1: ")
    told = json.loads(health(root, "--config", path, "--json")[1])
    assert told["verdict"] == "unfit" and "mlx5_5/1" in [each["subject"] for each in told["findings"]]


class Node:
    def __init__(self, start_daemon, folder):
        self.root, self._history = folder / "sys", folder / "history"
        self.rails = write_rails(self.root, 2)
        self.daemon = start_daemon("", "--sysfs", self.root, "--history-dir", self._history, simulate=False)

    def becomes(self, start):
        return eventually(lambda: (line := health(None)[1]).startswith(start) and line)

    def reboot(self, meanwhile=lambda: None, *, is_diskless=False):
        self.daemon.process.terminate()
        self.daemon.process.wait()
        Path(self.daemon.socket).with_name(port_record.COPY_NAME).unlink()
        (db := sqlite3.connect(self._history / "history.sqlite3")).executescript(
            "UPDATE records SET json = CAST(json_set(CAST(json AS TEXT), '$.boot_id', 'earlier') AS BLOB);"
        )
        db.close()
        if is_diskless:
            shutil.rmtree(self._history)
        meanwhile()
        self.daemon.start()


@pytest.fixture
def node(start_daemon, tmp_path):
    (node := Node(start_daemon, tmp_path)).becomes("ok")
    return node


@pytest.mark.parametrize("is_diskless", [False, True])
def test_a_reboot_is_no_evidence_that_a_port_is_back(node, is_diskless):
    write_tree(node.rails[1], DOWN)
    line = node.becomes("port_lost mlx5_1/1")
    node.reboot(is_diskless=is_diskless)
    assert health(None, "--was", line)[0] == (2 if is_diskless else 1)
    write_tree(node.rails[1], UP)
    eventually(lambda: health(None, "--was", line)[0] == 0)


def test_a_port_that_comes_back_slower_and_clearing_it(node):
    node.reboot(lambda: write_tree(node.rails[1], {"ports/1/rate": "200 Gb/sec (2X NDR)"}))
    assert node.becomes("port_slow") == "port_slow mlx5_1/1: It runs at 200 Gb/s, and has run at 400."
    assert health(None, "--clear", "mlx5_1/1")[0] == 0


def test_a_device_that_is_gone_is_not_mistaken_for_the_one_that_takes_its_name(node):
    def lose_the_first():
        shutil.rmtree(node.rails[0])
        node.rails[1].rename(node.rails[0])

    node.reboot(lose_the_first)
    assert node.becomes("port_lost").startswith("port_lost mlx5_0@0011:2233:4455:0000: The device has worked before")


def test_the_record_of_another_machine_is_forgotten(node):
    def replace_all():
        shutil.rmtree(node.rails[1])
        write_tree(node.rails[0], {"node_guid": "aaaa:0000:0000:0001"})

    node.reboot(replace_all)
    assert health(None)[0] == 0


async def test_links_get_time_to_come_up_unless_they_were_lost_before(tmp_path):
    rails = write_rails(root := tmp_path / "sys", 3)
    past = (await node_of(root)).past
    past.note_drop("mlx5_2", 1, time.time())
    for rail in rails[1:]:
        write_tree(rail, DOWN)

    async def found_at(uptime_seconds):
        node = await node_of(root, proc=write_tree(tmp_path / "proc", {"uptime": f"{uptime_seconds}.5 9"}))
        node.past = past.in_new_boot("next")
        node.past.observe(node.devices, time.time())
        return [each for each in brief(judge(node)) if "port_down" not in each]

    assert await found_at(60) == ["failure port_lost mlx5_2/1", "warning port_awaited mlx5_1/1"]
    assert await found_at(snapshot.LINKS_UP_SECONDS) == ["failure port_lost mlx5_1/1", "failure port_lost mlx5_2/1"]


@pytest.mark.parametrize("master", ["hv_netvsc", "bonding"])
def test_azure_may_take_its_front_end_away(node, master):
    def add():
        folder = write_device(node.root, "mlx5_an0", node_guid="0022:0000:0000:0001")
        (synthetic := folder / "device/net/eth1/master/device").mkdir(parents=True)
        (synthetic / "driver").symlink_to(f"../drivers/{master}")

    node.reboot(add)
    node.reboot(lambda: shutil.rmtree(node.root / "class/infiniband/mlx5_an0"))
    assert health(None)[0] == (master != "hv_netvsc")


@pytest.mark.parametrize("is_lent", [True, False])
def test_an_interface_that_is_given_to_a_pod_shows_no_gids(node, is_lent):
    def hide_gids():
        write_device(node.root, "roce0", [(1, "::", "")], node_guid="0022:0000:0000:0001")
        if is_lent:
            shutil.rmtree(node.root / "class/infiniband/roce0/device/net/eth1")

    node.reboot(
        lambda: write_device(node.root, "roce0", node_guid="0022:0000:0000:0001", **{"device/net/eth1/dev_port": 0})
    )
    node.reboot(hide_gids)
    assert health(None)[0] == (not is_lent)


@pytest.mark.parametrize(
    "text",
    [
        "device's health compromised - reached miss count",
        "CREATE_DCT(0x710) timeout. Will cause a leak of a command resource",
    ],
)
async def test_what_a_job_can_make_mlx5_log_drains_no_node(tmp_path, text):
    assert brief(judge(await after(tmp_path, (3, 0, f"{OURS}: {text}")))) == ["warning driver_error a"]


@pytest.mark.parametrize("vpd", ["SMDL=SW_MNG", "ConnectX-7"])
async def test_functions_that_manage_nvswitches_are_no_rails(tmp_path, vpd):
    write_rails(tmp_path)
    for number in range(8, 12):
        folder = write_rail(tmp_path, number, board_id="MT_2", **(DOWN if number > 8 else {}))
        write_tree(folder, {"device/vpd": vpd})
    assert bool(await found_in(tmp_path)) == ("SW_MNG" not in vpd)


def test_a_counter_whose_read_fails_is_left_alone_for_ever_longer(tmp_path, monkeypatch):
    folder = write_device(tmp_path, "a", **{"ports/1/counters/symbol_error": None, "ports/1/counters/link_downed": 3})

    def read_at(seconds):
        monkeypatch.setattr(counters.time, "monotonic", lambda: seconds)
        return sorted(counters.read_device(folder).ports["1"].counters["counters"])

    assert [read_at(0), read_at(121)] == [["link_downed"]] * 2
    (folder / "ports/1/counters/symbol_error").rmdir()
    write_tree(folder, {"ports/1/counters/symbol_error": 9})
    assert [read_at(600), read_at(602)] == [["link_downed"], ["link_downed", "symbol_error"]]


@pytest.mark.parametrize(("page_bytes", "fires"), [(4096, True), (65_536, False)])
async def test_fragmentation_goes_by_the_size_of_a_page(tmp_path, page_bytes, fires):
    proc = write_tree(tmp_path / "proc", {"buddyinfo": "Node 0, zone   Normal  90000 9000 900 90 1 0"})
    node = await node_of(write_device(tmp_path, "a").parents[2], proc=proc)
    node.host = node.host._replace(page_bytes=page_bytes)
    assert bool(judge(node)) == fires


@pytest.mark.parametrize("has_data_direct", [True, False])
async def test_acs_is_not_advised_against_where_data_direct_needs_it(tmp_path, has_data_direct):
    way = ("00:01.0", "01:00.0")
    write_adapter(tmp_path, "a", *way, "02:00.0", "03:00.0")
    write_function(tmp_path, *way, "02:01.0", "04:00.0", **GPU)
    write_bridge(tmp_path, *way, "02:01.0", acs_control=0x1D)
    if has_data_direct:
        write_tree(tmp_path / "bus/pci/drivers/mlx5_ib/0000:05:00.0", {"vendor": "0x15b3", "device": "0x2100"})
    assert ("warning acs_enabled a" in await found_in(tmp_path)) != has_data_direct


def test_each_drivers_counters_are_known_by_whole_words():
    """The names are those of Linux 6.12, and mana's of 7.2. Which are errors is model-labelled."""
    for driver, names in json.loads((Path(__file__).parents[1] / "data/counter-names.json").read_text()).items():
        assert not [name for name in names["others"].split() if errors.kind_of(name)], driver
        assert not [name for name in names["errors"].split() if not errors.kind_of(name)], driver


def test_devices_shows_rate_and_firmware(node):
    assert re.search(r"mlx5_0/1 .* 400 Gb/s +1\.0 ", node.daemon.ctl("devices").stdout)
