"""Reads the counters of ports, devices and interfaces, again and again."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rdmad.devices.sampler import DEADLINE_SECONDS, Sampler
from rdmad.diagnosis.counter_history import Counted, updated
from rdmad.diagnosis.port_history import MAX_PORTS_OF_ADAPTER
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.host.counters import Counters, read_device
from rdmad.host.pauses import PauseCounters
from rdmad.monitor.host_readers import Roots

# Less than the deadline, since a device's turn may not come at once.
STUCK_SECONDS = DEADLINE_SECONDS * 2 / 3


def _flat(counters: Counters) -> dict[str, int]:
    return {name: value for values in counters.values() for name, value in values.items()}


class Readings:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self.counters: dict[str, Counted] = {}
        self.pauses: dict[str, Counted] = {}
        self.times_stuck = Counter[str]()  # In a row, by device.
        self._sampler = Sampler(read_device)
        self._ethtool = ThreadPoolExecutor(1, "rdmad-ethtool")
        self._asking: asyncio.Future[dict[str, dict[str, int]]] | None = None
        self._interfaces: dict[str, PauseCounters] = {}

    async def take(self, node: Snapshot) -> None:
        folders = {
            device.name: folder
            for device, folder in self._roots.folders(node.devices)
            if len(device.ports) <= MAX_PORTS_OF_ADAPTER and device.not_a_rail != "switch_management"
        }
        await asyncio.gather(self._take_counters(folders), self._take_pauses(node))
        node.past.note_counted_drops(self.counters, node.now)

    async def _take_counters(self, folders: dict[str, Path]) -> None:
        found = await self._sampler.sample(list(folders.values()))
        stuck = self._sampler.stuck_for(STUCK_SECONDS)
        self.times_stuck = Counter({name: self.times_stuck[name] + 1 for name in folders if folders[name] in stuck})
        readings: dict[str, dict[str, int] | None] = {
            subject: None for subject in self.counters if subject.partition("/")[0] in folders
        }
        for name, reading in ((name, found[folder]) for name, folder in folders.items() if folder in found):
            readings |= {name: _flat(reading.counters)}
            readings |= {f"{name}/{number}": _flat(port.counters) for number, port in reading.ports.items()}
        self.counters = updated(self.counters, readings, asyncio.get_running_loop().time())

    async def _take_pauses(self, node: Snapshot) -> None:
        netdevs = {
            subject: port.netdevs
            for subject, device, port in node.ports()
            if device.index is not None and port.link_layer == "ethernet" and not device.virtual_function
        }
        if self._asking and not self._asking.done():
            return
        loop = asyncio.get_running_loop()
        self._asking = loop.run_in_executor(self._ethtool, self._read_pauses, netdevs)
        if (await asyncio.wait([self._asking], timeout=DEADLINE_SECONDS))[0]:
            self.pauses = updated(self.pauses, self._asking.result(), loop.time())

    def _read_pauses(self, netdevs: dict[str, list[str]]) -> dict[str, dict[str, int]]:
        known = self._interfaces
        self._interfaces = {
            name: known.get(name) or PauseCounters(name) for names in netdevs.values() for name in names
        }
        return {
            subject: values
            for subject, names in netdevs.items()
            if (values := next(filter(None, (self._interfaces[name].read() for name in names)), None))
        }
