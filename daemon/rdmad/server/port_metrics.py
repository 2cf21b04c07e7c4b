"""Port metrics, under node_exporter's names, labels and units."""

import asyncio
from collections import Counter, defaultdict

from rdmad.api.service import Service
from rdmad.devices.real import RealDevice
from rdmad.devices.sampler import Sampler
from rdmad.host.counters import Counters, DeviceReading, read_device
from rdmad.protocol.text import printable
from rdmad.server.exposition import family

BYTES_PER_SECOND_PER_GBPS = 125_000_000
# The data counters count words of four bytes, whatever the link's width.
_IN_WORDS = frozenset({"port_rcv_data", "port_xmit_data", "port_rcv_data_64", "port_xmit_data_64"})

_COUNTERS = {
    "port_rcv_data": "port_data_received_bytes",
    "port_xmit_data": "port_data_transmitted_bytes",
    "port_rcv_packets": "port_packets_received",
    "port_xmit_packets": "port_packets_transmitted",
    "unicast_rcv_packets": "unicast_packets_received",
    "unicast_xmit_packets": "unicast_packets_transmitted",
    "multicast_rcv_packets": "multicast_packets_received",
    "multicast_xmit_packets": "multicast_packets_transmitted",
    "port_rcv_errors": "port_errors_received",
    "port_rcv_discards": "port_discards_received",
    "port_xmit_discards": "port_discards_transmitted",
    "port_rcv_constraint_errors": "port_constraint_errors_received",
    "port_xmit_constraint_errors": "port_constraint_errors_transmitted",
    "port_rcv_remote_physical_errors": "port_receive_remote_physical_errors",
    "port_rcv_switch_relay_errors": "port_receive_switch_relay_errors",
    "port_xmit_wait": "port_transmit_wait",
    "VL15_dropped": "vl15_dropped",
} | {
    name: name
    for name in (
        "link_downed",
        "link_error_recovery",
        "local_link_integrity_errors",
        "excessive_buffer_overrun_errors",
        "symbol_error",
    )
}
_LEGACY = {
    "port_rcv_data_64": "legacy_data_received_bytes",
    "port_xmit_data_64": "legacy_data_transmitted_bytes",
    "port_rcv_packets_64": "legacy_packets_received",
    "port_xmit_packets_64": "legacy_packets_transmitted",
    "port_unicast_rcv_packets": "legacy_unicast_packets_received",
    "port_unicast_xmit_packets": "legacy_unicast_packets_transmitted",
    "port_multicast_rcv_packets": "legacy_multicast_packets_received",
    "port_multicast_xmit_packets": "legacy_multicast_packets_transmitted",
}
_HARDWARE = {
    "duplicate_request": "duplicate_requests_packets",
    "implied_nak_seq_err": "implied_nak_seq_errors",
    "local_ack_timeout_err": "local_ack_timeout_errors",
    "np_cnp_sent": "np_cnp_packets_sent",
    "np_ecn_marked_roce_packets": "np_ecn_marked_roce_packets_received",
    "out_of_buffer": "out_of_buffer_drops",
    "out_of_sequence": "out_of_sequence_packets_received",
    "packet_seq_err": "packet_sequence_errors",
    "req_cqe_error": "req_cqes_errors",
    "req_cqe_flush_error": "req_cqes_flush_errors",
    "req_remote_access_errors": "req_remote_access_errors",
    "req_remote_invalid_request": "req_remote_invalid_request_errors",
    "resp_cqe_error": "resp_cqes_errors",
    "resp_cqe_flush_error": "resp_cqes_flush_errors",
    "resp_local_length_error": "resp_local_length_errors",
    "resp_remote_access_errors": "resp_remote_access_errors",
    "rnr_nak_retry_err": "rnr_nak_retry_packets_received",
    "roce_adp_retrans": "roce_adp_retransmits",
    "roce_adp_retrans_to": "roce_adp_retransmits_timeout",
    "roce_slow_restart": "roce_slow_restart_used",
    "roce_slow_restart_cnps": "roce_slow_restart_cnps",
    "roce_slow_restart_trans": "roce_slow_restart",
    "rp_cnp_handled": "rp_cnp_packets_handled",
    "rp_cnp_ignored": "rp_cnp_ignored_packets_received",
    "rx_atomic_requests": "rx_atomic_requests",
    "rx_dct_connect": "rx_dct_connect_requests",
    "rx_icrc_encapsulated": "rx_icrc_encapsulated_errors",
    "rx_read_requests": "rx_read_requests",
    "rx_write_requests": "rx_write_requests",
}
FAMILIES = {
    folder: {file: f"{name}_total" for file, name in names.items()}
    for folder, names in (("counters", _COUNTERS), ("counters_ext", _LEGACY), ("hw_counters", _HARDWARE))
}
_HELP = {
    "info": "The device's board, firmware and type.",
    "state_id": "The port's state: 1 down, 2 init, 3 armed, 4 active, 5 active_defer.",
    "physical_state_id": "The port's physical state: 2 polling, 3 disabled, 5 link up, 6 recovering.",
    "rate_bytes_per_second": "The port's rate as sysfs gives it. For a bond it is that of one member.",
    "lifespan_seconds": "How long the kernel caches hardware counters, in whole seconds.",
    "hw_counter_total": "A counter that has no metric of its own, under the driver's name for it.",
} | {name: f"The port's {folder}/{file}." for folder, names in FAMILIES.items() for file, name in names.items()}


_LABELS = {
    "info": ("board_id", "device", "firmware_version", "hca_type"),
    "hw_counter_total": ("counter", "device", "port"),
}


def exposition(prefix: str, readings: dict[str, DeviceReading]) -> bytes:
    samples: defaultdict[str, list[tuple[tuple[str, ...], float]]] = defaultdict(list)

    def add_counters(where: tuple[str, str], counters: Counters, families: dict[str, dict[str, str]]) -> None:
        others = {}
        for folder, values in counters.items():
            known = families.get(folder, {})
            for file, value in values.items():
                if name := known.get(file):
                    samples[name].append((where, value * 4 if file in _IN_WORDS else value))
                elif file != "lifespan":
                    others[file] = value
                elif families:
                    samples["lifespan_seconds"].append((where, value // 1000))
        samples["hw_counter_total"] += [((printable(file), *where), value) for file, value in others.items()]

    for name, reading in readings.items():
        identity = reading.board_id, name, reading.firmware_version, reading.hca_type
        samples["info"].append((tuple(map(printable, identity)), 1))
        add_counters((device := printable(name), ""), reading.counters, {})
        for number, port in reading.ports.items():
            where = device, str(number)
            rate = None if port.rate_gbps is None else port.rate_gbps * BYTES_PER_SECOND_PER_GBPS
            gauges = {
                "state_id": port.state_id,
                "physical_state_id": port.physical_state_id,
                "rate_bytes_per_second": rate,
            }
            for gauge, value in gauges.items():
                if value is not None:
                    samples[gauge].append((where, value))
            add_counters(where, port.counters, FAMILIES)
    return b"".join(
        family(name, _HELP[name], _LABELS.get(name, ("device", "port")), found, prefix)
        for name, found in samples.items()
        if found
    )


class PortMetrics:
    def __init__(self, service: Service) -> None:
        self.stale: dict[str, bool] = {}
        self.failed_reads: Counter[str] = Counter()
        self._service = service
        self._sampler = Sampler(read_device)
        self._scrape: asyncio.Task[bytes] | None = None

    async def render(self) -> bytes:
        """Scrapes that overlap share one reading."""
        if not self._scrape or self._scrape.done():
            self._scrape = asyncio.create_task(self._render())
        return await asyncio.shield(self._scrape)

    async def _render(self) -> bytes:
        devices = self._service.broker.devices.by_id.values()
        folders = {device.name: device.folder for device in devices if isinstance(device, RealDevice)}
        found = await self._sampler.sample(list(folders.values()))
        readings = {name: found[folder] for name, folder in folders.items() if folder in found}
        self.stale = {name: name not in readings for name in folders}
        self.failed_reads = Counter(
            {
                name: self.failed_reads[name] + (readings[name].failed_reads if name in readings else 0)
                for name in folders
            }
        )
        if not readings:
            return b""
        return await asyncio.to_thread(exposition, self._service.books.config.metrics.port_prefix, readings)
