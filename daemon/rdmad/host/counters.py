"""A device's counters in sysfs. One bad file costs one value."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from rdmad.host import sysfs
from rdmad.protocol.devices import MAX_PORT_NUMBER

MAX_COUNTERS_PER_FOLDER = 512
MAX_FILES_PAUSED = 65_536
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 120, 86_400
PORT_FOLDERS = ("counters", "counters_ext", "hw_counters")
DEVICE_FOLDERS = ("hw_counters", "diag_counters")
_WRITE_ONLY = "clear_diag"

Counters = dict[str, dict[str, int]]  # by folder, then by file


class PortReading(NamedTuple):
    state_id: int | None
    physical_state_id: int | None
    rate_gbps: float | None
    counters: Counters


class DeviceReading(NamedTuple):
    board_id: str
    firmware_version: str
    hca_type: str
    ports: dict[str, PortReading]
    counters: Counters
    failed_reads: int


class _Pause(NamedTuple):
    until: float
    seconds: float


# A file whose read fails may cost a line in the kernel's log each time, so it is left alone for ever longer.
_paused: dict[str, _Pause] = {}


def _pause(path: str) -> None:
    seconds = min(4 * _paused[path].seconds, LONGEST_PAUSE_SECONDS) if path in _paused else FIRST_PAUSE_SECONDS
    if len(_paused) >= MAX_FILES_PAUSED:
        _paused.clear()
    _paused[path] = _Pause(time.monotonic() + seconds, seconds)


def _read_folder(path: str) -> tuple[dict[str, int], int]:
    values: dict[str, int] = {}
    failures = 0
    try:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return values, failures
    try:
        for name in sysfs.names_in(folder)[:MAX_COUNTERS_PER_FOLDER]:
            if (pause := _paused and _paused.get(f"{path}/{name}")) and time.monotonic() < pause.until:
                failures += name != _WRITE_ONLY
                continue
            try:
                file = os.open(name, os.O_RDONLY, dir_fd=folder)
                try:
                    values[name] = int(os.read(file, 64))
                finally:
                    os.close(file)
                if pause:
                    _paused.pop(f"{path}/{name}", None)
            except OSError:
                _pause(f"{path}/{name}")
                failures += name != _WRITE_ONLY
            except ValueError:
                pass  # Old kernels write "N/A (no PMA)" for a counter that the device lacks.
    finally:
        os.close(folder)
    return values, failures


def read_device(folder: Path) -> DeviceReading:
    failed_reads = 0

    def read_folders(parent: str, names: tuple[str, ...]) -> Counters:
        nonlocal failed_reads
        found = {}
        for name in names:
            found[name], failures = _read_folder(f"{parent}/{name}")
            failed_reads += failures
        return found

    ports = {}
    for number in sysfs.names_in(f"{folder}/ports"):
        if number.isdecimal():
            port = f"{folder}/ports/{number}"
            state = sysfs.read_state(port)
            ports[number] = PortReading(
                sysfs.PORT_STATES.index(state) if state in sysfs.PORT_STATES else None,
                sysfs.read_number(f"{port}/phys_state"),
                sysfs.read_rate_gbps(port),
                read_folders(port, PORT_FOLDERS),
            )
    board_id, firmware_version, hca_type = (
        sysfs.read(f"{folder}/{name}") or "" for name in ("board_id", "fw_ver", "hca_type")
    )
    counters = read_folders(str(folder), DEVICE_FOLDERS)
    return DeviceReading(board_id, firmware_version, hca_type, ports, counters, failed_reads)


def read_hw_counters(names: frozenset[str], folder: Path) -> dict[int, dict[str, int]]:
    """Only these, by port."""
    ports = (int(each) for each in sysfs.names_in(f"{folder}/ports") if each.isdecimal())
    return {
        port: {
            name: value
            for name in names.intersection(sysfs.names_in(f"{folder}/ports/{port}/hw_counters"))
            if (value := sysfs.read_number(f"{folder}/ports/{port}/hw_counters/{name}")) is not None
        }
        for port in ports
        if port <= MAX_PORT_NUMBER
    }
