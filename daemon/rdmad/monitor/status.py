"""The daemon's totals and budgets, as callers and checks are shown them."""

import asyncio
import itertools
import socket
import time
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version

from rdmad.broker.broker import Broker
from rdmad.broker.cgroup_limits import CgroupLimits
from rdmad.broker.root_link import RootLink
from rdmad.diagnosis.classifier import CATALOGUE
from rdmad.host.process import Facts
from rdmad.monitor.holder_views import who
from rdmad.monitor.monitor import Monitor
from rdmad.policy.budget import Budget
from rdmad.policy.quotas import Quota
from rdmad.policy.rights import ALL_RIGHTS, Rights
from rdmad.protocol import usage
from rdmad.protocol.events import Event
from rdmad.runtime.fair_table import FairTable

VERSION = version("rdmad")
MAX_RECENT_FALLBACKS = 50
MAX_NARROW_PATHS_SHOWN = 100


def _budget(budget: Budget) -> usage.Budget:
    return usage.Budget.model_validate(budget, from_attributes=True)


def _fallback(at: float, event: Event, facts: Facts) -> usage.Fallback:
    cause = CATALOGUE[event.reason or ""]
    words = {"meaning": cause.meaning, "fix": cause.fix}
    return usage.Fallback.model_validate(dict(event) | who(facts) | words | {"time": at})


class DaemonStatus:
    def __init__(
        self, broker: Broker, monitor: Monitor, root: RootLink, cgroup_limits: CgroupLimits, *, is_simulated: bool
    ) -> None:
        self.ready = asyncio.Event()
        self._started_at = time.time()
        self._books, self._devices, self._monitor = broker.books, broker.devices, monitor
        self._root, self._cgroup_limits, self._is_simulated = root, cgroup_limits, is_simulated
        self._recent_fallbacks: FairTable[int, tuple[float, Event, Facts]] = FairTable(MAX_RECENT_FALLBACKS)
        self._books.events.taps.append(self._remember_fallback)

    def _remember_fallback(self, event: Event) -> None:
        if event.kind == "fallback":
            holder = self._books.holders.get(event.holder or "")
            fallback = time.time(), event, holder.facts if holder else Facts()
            self._recent_fallbacks.put(event.uid, self._books.next_serial(), fallback)

    def view(self, rights: Rights = ALL_RIGHTS) -> usage.Status:
        books, monitor = self._books, self._monitor
        tracing = monitor.canary.tracing
        refusals = Counter[str]()
        for (kind, _, cause), count in monitor.incidents.totals.items():
            if kind == "refused":
                refusals[cause] += count
        rdma_connections = sum(booked.connections for booked in books.devices.values())
        return usage.Status(
            version=VERSION,
            started=self._started_at,
            hostname=socket.gethostname(),
            monitor_only=books.config.monitor_only,
            simulated=self._is_simulated,
            ready=self.ready.is_set(),
            devices=len(books.devices),
            holders=len(monitor.census.entries()),
            rdma_connections=rdma_connections,
            tcp_connections=books.tcp_connections,
            spare_qps=len(books.spare_qps),
            working_rdma_connections=rdma_connections - books.shortfalls.interrupted_on_devices,
            shortfalls={kind: count for kind, count in books.shortfalls.connections.items() if count},
            queue_memory=_budget(books.ledger.queues),
            pool=_budget(books.ledger.slabs),
            fallbacks=dict(books.fallbacks),
            pins_refused=dict(books.pins_refused),
            recent_fallbacks=[
                _fallback(*each) for each in self._recent_fallbacks.values() if rights.may_see(each[1].uid)
            ][::-1],
            quotas=[self.quota_use(quota) for quota in self._quotas_shown(rights)],
            tracing="on" if tracing.is_on else "off",
            tracing_detail=tracing.detail,
            tracing_gaps=tracing.gaps,
            live_jobs=len(monitor.jobs.live),
            refusals=dict(refusals),
            sees_all_processes=monitor.sees_all_processes,
            history_error=monitor.history.error,
            narrow_paths=list(itertools.islice(self._narrow_paths(rights), MAX_NARROW_PATHS_SHOWN)),
            shown=rights.shown,
        )

    def _quotas_shown(self, rights: Rights) -> list[Quota]:
        """To an ordinary user, those that their processes are under."""
        if rights.sees_all:
            return [quota.fullest() for quota in self._books.quotas]
        own = (holder for holder in self._books.holders.values() if rights.may_see(holder.uid))
        return list(dict.fromkeys(quota for holder in own for quota in holder.account.quotas))

    def _narrow_paths(self, rights: Rights) -> Iterator[usage.NarrowPath]:
        for uid, peer, (device_id, port), mtu in self._books.paths.narrow(self._books.clock()):
            if rights.may_see(uid) and (device := self._devices.by_id.get(device_id)):
                yield usage.NarrowPath(device=device.name, port=port, peer=str(peer), mtu=mtu, uid=uid)

    def quota_use(self, quota: Quota) -> usage.QuotaUse:
        settings = quota.settings
        needs_root = ["Its memlock raises nothing while rdmad-root is not running."]
        return usage.QuotaUse(
            subject=settings.subject,
            job=quota.job,
            connections=quota.connections,
            max_connections=settings.connections,
            used_bytes=quota.budget.used_bytes,
            limit_bytes=quota.budget.limit_bytes if settings.bytes else None,
            memlock_bytes=settings.memlock.of(self._books.host_bytes) if settings.memlock else None,
            hca_handle=settings.hca_handle,
            hca_object=settings.hca_object,
            error=self._cgroup_limits.error_of(settings),
            warnings=self._cgroup_limits.warnings.get(settings, [])
            + needs_root * bool(settings.memlock and not self._root.is_connected),
        )
