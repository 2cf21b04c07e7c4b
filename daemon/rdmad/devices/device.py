"""One device, as the broker sees it whether it is real or simulated."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from rdmad.devices.probe import Probed
from rdmad.policy.device_account import DeviceAccount
from rdmad.policy.ladder import Rung
from rdmad.policy.ledger import Price
from rdmad.protocol.devices import MAX_PORT_NUMBER, Cabling, NotARail, Port, Stall
from rdmad.protocol.reasons import Reason, Refusal
from rdmad.verbs.interface import Caps, Limits
from rdmad.verbs.profiles import UNKNOWN_DRIVER, Profile

MAX_QUOTES_CACHED = 256


class CallFailed(OSError):
    """A verbs call that the daemon made for a holder has failed. `strerror` names the call."""


@dataclass(slots=True, frozen=True)
class Quote:
    """What a QP of one size costs on a device, and whether the limits already known rule it out."""

    caps: Caps
    price: Price
    refusal: Refusal | None


class Device(ABC):
    simulated = virtual_function = False
    # On a simulated device this stands for each holder's limit.
    memlock_bytes: int | None = None
    stall: Stall | None = None
    cabling: Cabling | None = None

    def __init__(self, device_id: str, name: str, guid: str, driver: str, profile: Profile) -> None:
        self.id = device_id
        self.name = name
        self.guid = guid
        self.driver = driver
        self.profile = profile
        self.kernel_index: int | None = None
        self.numa_node: int | None = None
        self.firmware: str | None = None
        self.not_a_rail: NotARail | None = None
        self.ports: dict[int, Port] = {}
        self.open_ports: dict[int, tuple[Device, Port]] = {}  # Those that can take a connection.
        self.unusable_because: str | None = "it has not been probed yet"
        self.limits = UNKNOWN_DRIVER.limits
        self.probed = Probed()
        self.account = DeviceAccount(device_id)
        self.quote = functools.lru_cache(MAX_QUOTES_CACHED)(self._quote)

    def set_port(self, port: Port) -> None:
        self.ports[port.number] = port
        # A RoCE port can be active before it has an address.
        self.open_ports = {
            number: (self, each)
            for number, each in self.ports.items()
            if each.state == "active" and each.gids and number <= MAX_PORT_NUMBER
        }

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        self.account.max_qp, self.account.max_mr = limits.max_qp, limits.max_mr
        self.quote.cache_clear()

    def set_probed(self, probed: Probed) -> None:
        self.probed, self.unusable_because = probed, None
        self.quote.cache_clear()

    @property
    def inline_competes_with_depth(self) -> bool:
        """A driver that rdmad does not know may well do as mlx5 does."""
        return self.profile.max_send_ring_bytes is not None or not self.profile.is_known

    def _quote(self, rung: Rung, inline: int, send_sge: int, recv_sge: int, unpooled_block_bytes: int) -> Quote:
        caps, profile = Caps(*rung, inline, send_sge, recv_sge), self.profile
        price = Price(sum(rung), profile.queue_bytes(caps), profile.queues_are_locked, sum(rung) * unpooled_block_bytes)
        return Quote(caps, price, self._refusal_of_size(caps))

    def _refusal_of_size(self, caps: Caps) -> Refusal | None:
        if max(caps.send_sge, caps.recv_sge) > self.limits.max_sge:
            return Refusal(Reason.DEVICE_ERROR, f"the device takes at most {self.limits.max_sge} scatter entries")
        deepest = self.deepest(caps)
        if caps.send_wr > deepest.send_wr or caps.recv_wr > deepest.recv_wr:
            return Refusal(Reason.DEVICE_LIMIT, f"the device's deepest queues are {deepest}")
        return None

    def deepest(self, caps: Caps) -> Rung:
        """As probed, for entries of this width."""
        max_send_wr = self.probed.max_send_wr
        if self.profile.max_send_ring_bytes is not None:
            narrowest, asked = (self.profile.rings(each)[0].entry_bytes for each in (Caps(1, 1), caps))
            max_send_wr = max_send_wr * narrowest // asked
        return Rung(max_send_wr, self.probed.max_recv_wr)

    def left_as_it_was(self) -> AbstractContextManager[None]:
        """Rehearsals inside this use up nothing."""
        return nullcontext()

    @abstractmethod
    def rehearse(self, caps: Caps, price: Price, contiguous_bytes: int) -> None:
        """Raises CallFailed with what the holder's own calls would meet, if that can be known here."""

    @abstractmethod
    def check_health(self, on_result: Callable[[bool], None]) -> None:
        """Tries the smallest QP. `on_result` is called on the loop, now or later."""
