"""A device as callers and checks are shown it."""

from rdmad.broker.broker import Broker
from rdmad.broker.records import BookedDevice
from rdmad.protocol import devices
from rdmad.verbs.interface import NO_SIZE_LIMIT


def _if_limited(size_bytes: int) -> int | None:
    return size_bytes if size_bytes < NO_SIZE_LIMIT else None


def device_view(broker: Broker, booked: BookedDevice) -> devices.Device:
    found = booked.device
    why = broker.devices.why_unusable(found) or ("it keeps failing, and is being rested" if booked.rests else None)
    return devices.Device(
        name=found.name,
        id=found.id,
        index=found.kernel_index,
        guid=found.guid,
        driver=found.driver,
        simulated=found.simulated,
        illustrative=list(found.profile.illustrative) if found.simulated else [],
        numa_node=found.numa_node,
        virtual_function=found.virtual_function,
        not_a_rail=found.not_a_rail,
        firmware=found.firmware,
        usable=why is None,
        unusable_because=why,
        max_qp=found.limits.max_qp,
        max_mr=found.limits.max_mr,
        qps=found.account.qps + found.account.unmanaged_qps,
        mrs=found.account.mrs + found.account.unmanaged_mrs,
        max_send_wr=found.probed.max_send_wr,
        max_recv_wr=found.probed.max_recv_wr,
        max_inline=found.probed.max_inline,
        windows=found.probed.windows,
        max_mr_bytes=_if_limited(found.limits.max_mr_bytes),
        max_window_bytes=_if_limited(found.profile.max_window_bytes),
        connections=booked.connections,
        setups_in_flight=len(booked.gate.in_flight),
        setups_waiting=booked.gate.waiting,
        queue_bytes=found.account.queue_bytes,
        registrations=found.account.mrs,
        ports=list(found.ports.values()),
        stall=found.stall,
        cabling=found.cabling,
    )
