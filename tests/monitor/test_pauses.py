"""Pause frames, through pyroute2's own decoding. Only the kernel's answers to its calls are made up."""

import ctypes
import struct

import pytest
from pyroute2.ethtool import ioctl

from rdmad.api.service import Service
from rdmad.config.settings import Config
from rdmad.host.pauses import PauseCounters
from rdmad.monitor.host_readers import Roots
from rdmad.monitor.readings import Readings
from tests.support.health import brief, judge, node_of
from tests.support.scrapes import scrape
from tests.support.sysfs import write_device


@pytest.fixture
def statistics(monkeypatch):
    values = {f"rx{queue}_packets": 5 for queue in range(100)}

    def answer(tool):
        address = ctypes.cast(tool.ifreq.gstats, ctypes.c_void_p).value
        if ctypes.c_uint32.from_address(address).value == ioctl.ETHTOOL_GSTRINGS:
            at, data = 12, b"".join(name.encode().ljust(32, b"\0") for name in values)
        else:
            at, data = 8, struct.pack(f"{len(values)}Q", *values.values())
        ctypes.memmove(address + at, data, len(data))

    monkeypatch.setattr(ioctl.IoctlEthtool, "get_stringset_length", lambda tool, which: len(values))
    monkeypatch.setattr(ioctl.IoctlEthtool, "ioctl", answer)
    return values


async def after_a_minute(root, statistics, rises):
    write_device(root, "a", **{"ports/1/gid_attrs/ndevs/1": "eth0"})
    node, readings = await node_of(root, index=1), Readings(Roots(root))
    statistics |= dict.fromkeys(rises, 0)
    await readings.take(node)
    readings.pauses["a/1"].read_at = readings.pauses["a/1"].first_read_at = readings.pauses["a/1"].read_at - 60
    statistics |= rises
    await readings.take(node)
    node.pauses = readings.pauses
    return node


@pytest.mark.parametrize(
    ("name", "harmless", "harmful", "words"),
    [
        ("rx_prio3_pause_duration", 20_000_000, 45_000_000, "Priority 3 was paused for up to 7"),
        ("tx_global_pause_duration", 20_000_000, 45_000_000, "The link was paused"),
        ("rx_pause_duration_prio_4", 20_000_000, 45_000_000, "Priority 4"),
        ("pfc_pri5_tx_duration_us", 20_000_000, 45_000_000, "Priority 5"),
        ("rx_priority_3_xoff.nic", 60_000, 150_000, "Priority 3"),
        ("tx_pause_storm_error_events", 0, 1, "has stalled"),
    ],
)
async def test_a_storm_is_known_in_each_drivers_spelling(tmp_path, statistics, name, harmless, harmful, words):
    assert judge(await after_a_minute(tmp_path, statistics, {name: harmless})) == []
    findings = judge(await after_a_minute(tmp_path, statistics, {name: harmful}))
    assert (brief(findings), words in findings[0].evidence) == (["warning pause_storm a/1"], True)


async def test_many_short_pauses_are_no_storm_and_are_exported(tmp_path, statistics):
    node = await after_a_minute(tmp_path, statistics, {"rx_prio3_pause": 900_000, "rx_prio3_pause_duration": 1_500_000})
    assert judge(node) == []
    service = Service(Config(), simulate=True)
    service.health.readings.pauses = node.pauses
    text = await scrape(service)
    assert 'rdmad_pause_frames_total{device="a",direction="rx",port="1",priority="3"} 900000\n' in text
    assert 'rdmad_pause_seconds_total{device="a",direction="rx",port="1",priority="3"} 1.5' in text


def test_the_names_are_read_again_when_their_number_changes(statistics):
    statistics["rx_global_pause"] = 7
    counters = PauseCounters("eth0")
    assert counters.read() == {"frames rx all": 7}
    del statistics["rx0_packets"]
    assert counters.read() == {"frames rx all": 7}


@pytest.mark.parametrize("netdev", ["lo", "absent0"])
def test_a_real_interface_with_no_statistics(netdev):
    assert PauseCounters(netdev).read() == {}
