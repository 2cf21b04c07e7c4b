"""Runs the real checks on a made-up tree, through the real readers."""

import struct
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

from rdmad.cli.doctor import evidence
from rdmad.cli.doctor.examination import read_host
from rdmad.config.settings import Config
from rdmad.diagnosis import runner
from rdmad.diagnosis.findings import adjusted
from rdmad.monitor.host_readers import OF_THE_NODE, Roots
from tests.support.sysfs import write_device, write_tree

INFINIBAND = {"ports/1/link_layer": "InfiniBand", "ports/1/rate": "200 Gb/sec (4X HDR)", "ports/1/sm_lid": "0x1"}
GPU = {"class": "0x030200", "vendor": "0x10de"}
DOWN = {"ports/1/state": "1: DOWN", "ports/1/phys_state": "2: Polling"}


async def node_of(root, config="", *, index=None, **other_roots):
    """`index` makes its devices seem to be the kernel's own."""
    with ThreadPoolExecutor(1) as threads:
        node = await evidence.from_sysfs(Config.model_validate(tomllib.loads(config)), root, threads, 60)
    node.devices = [each.model_copy(update={"index": index, "usable": False}) for each in node.devices]
    await read_host(node, Roots(root, **other_roots), OF_THE_NODE, 60)
    return node


def judge(node):
    """No check may fail."""
    node.now = time.time()
    findings, left_out = runner.run(node)
    assert not [each for each in left_out if each.why.startswith("it failed")]
    assert all(each.fix and each.evidence for each in findings)
    return adjusted(findings, node.expected)


def brief(findings):
    return [f"{each.severity} {each.id} {each.subject}" for each in findings]


async def found_in(root, config=""):
    return brief(judge(await node_of(root, config)))


def write_function(root, *way, **files):
    """A PCI function, by the addresses from its root port on."""
    folder = root.joinpath("devices/pci0000:00", *(f"0000:{each}" for each in way))
    folder.mkdir(parents=True, exist_ok=True)
    link = root / "bus/pci/devices" / folder.name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.is_symlink() or link.symlink_to(folder)
    return write_tree(folder, files)


def write_adapter(root, name, *way, **files):
    function = write_function(root, *way, **{"class": "0x020700", f"infiniband/{name}": ""}, **files)
    (function / "driver").symlink_to("../drivers/mlx5_core")
    (write_device(root, name) / "device").symlink_to(function)
    return function


def write_bridge(root, *way, acs_control=0, size_bytes=4096):
    """It has AER first, and then ACS."""
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x148 << 20 | 1)
    struct.pack_into("<IHH", config, 0x148, 0x0D, 0x5F, acs_control)
    (write_function(root, *way, **{"class": "0x060400"}) / "config").write_bytes(config[:size_bytes])
