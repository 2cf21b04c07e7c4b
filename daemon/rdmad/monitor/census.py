"""Everybody who holds RDMA objects, as the kernel sees it, and the last holders that exited.

The counts are lower bounds: netlink does not list objects that were made through mlx5's DEVX.
"""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rdmad.broker.broker import Broker
from rdmad.broker.processes import holder_name
from rdmad.broker.records import Holder
from rdmad.host import cgroups, process, rdma_netlink
from rdmad.host.rdma_netlink import Owned, Owner
from rdmad.policy.shares import Shares
from rdmad.protocol.usage import CgroupLimit
from rdmad.runtime.fair_table import FairTable

FRESH_SECONDS = 0.5
PATIENCE_SECONDS = 5
# Listing objects queries the driver for each QP, so on a busy host surveys are spaced to take this share of the time.
MAX_SHARE_OF_TIME = 0.02
MAX_DEPARTED = 64
MAX_SIGHTINGS = 16_384
# It has one QP on every port, for management, and is nobody's job.
_ALWAYS_THERE = "ib_core"

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Sighting:
    serial: int
    owner: Owner
    facts: process.Facts = field(default_factory=process.Facts)
    objects: dict[str, Counter[str]] = field(default_factory=dict)  # by device
    cgroup_use: cgroups.Table = field(default_factory=dict)
    cgroup_limits: list[CgroupLimit] = field(default_factory=list)
    peaks: Counter[str] = field(default_factory=Counter)


class Entry(NamedTuple):
    """One holder, from the books, from the kernel, or from both."""

    serial: int
    name: str
    managed: Holder | None
    seen: Sighting | None
    exited_at: float | None = None

    @property
    def facts(self) -> process.Facts:
        return self.seen.facts if self.seen else self.managed.facts if self.managed else process.Facts()

    @property
    def uid(self) -> int | None:
        return self.managed.uid if self.managed else self.facts.uid

    @property
    def objects(self) -> Counter[str]:
        """Over all devices."""
        return sum(self.seen.objects.values(), Counter[str]()) if self.seen else Counter[str]()


class _Look(NamedTuple):
    facts: process.Facts
    cgroup_use: cgroups.Table
    cgroup_limits: list[CgroupLimit]


def _look_at(pids: Iterable[int]) -> dict[int, _Look]:
    root = cgroups.rdma_root(cgroups.ROOT)

    @functools.cache
    def of_cgroup(cgroup: str) -> tuple[cgroups.Table, list[CgroupLimit]]:
        return cgroups.read_table(root, cgroup, "rdma.current"), cgroups.tightest_limits_over(root, cgroup)

    facts = {pid: process.read_facts(pid) for pid in pids}
    return {pid: _Look(each, *of_cgroup(each.place.rdma or "/")) for pid, each in facts.items()}


def _name(owner: Owner) -> str:
    return holder_name(owner) if isinstance(owner, int) else f"kernel:{owner}"


class Census:
    def __init__(self, broker: Broker, list_owned: Callable[[list[int]], Owned] = rdma_netlink.list_owned) -> None:
        self.departed: FairTable[int, Entry] = FairTable(MAX_DEPARTED)
        self.on_departure: Callable[[Entry], None] = lambda entry: None
        self._broker = broker
        self._books = broker.books
        self._list_owned = list_owned
        self._sightings: dict[Owner, Sighting] = {}
        self._survey: asyncio.Task[None] | None = None
        self._surveyed_at = float("-inf")
        self._took_seconds = 0.0
        self.began_at = 0.0  # By the wall clock, of the last survey that has ended.
        broker.on_exit = self._on_exit

    def entries(self) -> list[Entry]:
        seen = {_name(owner): each for owner, each in self._sightings.items() if each.objects}
        managed = [
            Entry(holder.serial, name, holder, seen.pop(name, None))
            for name, holder in self._books.holders.items()
            if holder.holds_something or name in seen
        ]
        return sorted(
            [*managed, *(Entry(each.serial, name, None, each) for name, each in seen.items())],
            key=lambda each: each.serial,
        )

    def _on_exit(self, holder: Holder) -> None:
        seen = self._sightings.pop(holder.pid or 0, None)
        if seen or holder.peak_connections:
            self._depart(holder.name, holder, seen)

    def _depart(self, name: str, managed: Holder | None, seen: Sighting | None) -> None:
        if seen:
            seen.objects = {}
        entry = Entry(self._books.next_serial(), name, managed, seen, time.time())
        self.departed.put(entry.uid, entry.serial, entry)
        self.on_departure(entry)

    @property
    def rest_seconds(self) -> float:
        """The least pause before a survey that nobody has asked for."""
        return self._took_seconds / MAX_SHARE_OF_TIME

    async def refresh(self, *, however_fresh: bool = False) -> None:
        """A device that does not answer leaves the last survey standing."""
        is_due = self._books.clock() > self._surveyed_at + max(FRESH_SECONDS, self._took_seconds)
        if not self._survey and (is_due or however_fresh):
            self._survey = asyncio.create_task(self._take_survey())
        if self._survey:
            await asyncio.wait([self._survey], timeout=PATIENCE_SECONDS)

    async def _take_survey(self) -> None:
        started, began_at = self._books.clock(), time.time()
        devices = self._broker.devices.by_id.values()
        names = {device.kernel_index: device.name for device in devices if device.kernel_index is not None}
        known = set(self._sightings)

        def job() -> tuple[Owned, dict[int, _Look]]:
            owned = self._list_owned(list(names)) if names else {}
            return owned, _look_at(owner for owner in known | owned.keys() if isinstance(owner, int))

        try:
            if names or known:
                owned, looks = await asyncio.to_thread(job)
                # A holder that exited during the survey has been noted already.
                for owner in known - self._sightings.keys():
                    owned.pop(owner, None)
                self._apply(
                    {owner: {names[index]: counts for index, counts in by.items()} for owner, by in owned.items()},
                    looks,
                )
                self.began_at = began_at
        except OSError as error:
            log.warning("cannot list who holds RDMA objects: %s", error)
        finally:
            self._survey, self._surveyed_at = None, self._books.clock()
            self._took_seconds = self._surveyed_at - started

    def _apply(self, owned: dict[Owner, dict[str, Counter[str]]], looks: dict[int, _Look]) -> None:
        for owner, sighting in list(self._sightings.items()):
            sighting.objects = {}
            look = looks.get(owner) if isinstance(owner, int) else None
            # A job that has let go of everything is remembered until it exits, since it may be about to fail.
            if look and look.facts.started != sighting.facts.started and _name(owner) not in self._books.holders:
                self._depart(_name(owner), None, self._sightings.pop(owner))
        shares = Shares()
        for sighting in self._sightings.values():
            shares.count(self._books.owner_of(sighting.facts.uid), +1)
        for owner, objects in owned.items():
            look = looks.get(owner) if isinstance(owner, int) else None
            if owner in (_ALWAYS_THERE, os.getpid()) or (look and look.facts.started is None):
                continue
            user = self._books.owner_of(look.facts.uid if look else None)
            if owner not in self._sightings and shares.has_room(user, MAX_SIGHTINGS):
                shares.count(user, +1)
                self._sightings[owner] = Sighting(self._books.next_serial(), owner)
            with contextlib.suppress(KeyError):
                sighting = self._sightings[owner]
                sighting.objects = objects
                if look:
                    sighting.facts, sighting.cgroup_use, sighting.cgroup_limits = look
                sighting.peaks |= sum(objects.values(), Counter(pinned_bytes=sighting.facts.pinned_bytes))
