"""Prometheus metrics. They come from running totals, so a scrape costs the same however many connections there are."""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter

from prometheus_client import ProcessCollector

from rdmad.api import views
from rdmad.api.caller import Caller
from rdmad.api.service import Service
from rdmad.diagnosis.counter_history import HOUR_SECONDS
from rdmad.diagnosis.findings import adjusted
from rdmad.monitor.status import VERSION
from rdmad.policy.mad_queue import MadQueue
from rdmad.policy.rights import Rights
from rdmad.protocol.reasons import Reason
from rdmad.protocol.text import printable
from rdmad.server.exposition import family, single, text_of
from rdmad.server.port_metrics import PortMetrics

MAX_HOLDER_SERIES = 20
MAX_JOB_SERIES = 100


def _may_name(rights: Rights, job_id: str, uid: int | None) -> bool:
    """The id of a user's own systemd has their uid in it."""
    return rights.may_see(uid) or not job_id.startswith("unit:user@")


class Metrics:
    def __init__(self, service: Service) -> None:
        self.reloads = {"success": 0, "failure": 0}
        self._service = service
        self._ports = PortMetrics(service)
        self._process = ProcessCollector(namespace="rdmad", registry=None)

    async def render(self, caller: Caller) -> bytes:
        ports = await self._ports.render()
        await caller.turn()
        return b"".join([*self._families(caller.rights), text_of(self._process.collect()), ports])

    def _families(self, rights: Rights) -> Iterator[bytes]:
        simulated = str(self._service.simulator is not None).lower()
        yield family("build_info", "The running release.", ("version", "simulated"), [((VERSION, simulated), 1)])
        reloads = (((result,), count) for result, count in self.reloads.items())
        yield family("config_reloads_total", "Reloads of the config.", ("result",), reloads)
        yield single(
            "storage_failing", "1 while the books cannot be stored.", bool(self._service.books.storage_failure)
        )
        yield from self._connections()
        yield from self._devices()
        yield from self._headroom()
        yield from self._memory(rights)
        yield from self._mads()
        yield from self._jobs(rights)
        yield from self._quotas(rights)
        yield from self._health(rights)

    def _health(self, rights: Rights) -> Iterator[bytes]:
        health = self._service.health
        findings, left_out = health.findings(rights) if health.looked_once.is_set() else ([], [])
        findings = adjusted(findings, self._service.books.config.doctor)
        labels = {(each.id, each.severity, printable(each.subject)): 1 for each in findings if each.scope == "node"}
        yield family("finding", "1 for each finding about the node.", ("id", "severity", "subject"), labels.items())
        yield family(
            "check_left_out",
            "1 for a check that cannot be made.",
            ("check",),
            (((each.check,), 1) for each in left_out),
        )
        samples: dict[str, list[tuple[tuple[str, ...], float]]] = {"frames": [], "microseconds": []}
        for subject, counted in health.readings.pauses.items():
            for name, value in counted.values.items():
                kind, *which = name.split()
                samples.get(kind, []).append(((*subject.split("/"), *which), value))
        names = ("device", "port", "direction", "priority")
        yield family("pause_frames_total", "Pause frames, of one priority or of all.", names, samples["frames"])
        seconds = ((values, microseconds / 1e6) for values, microseconds in samples["microseconds"])
        yield family("pause_seconds_total", "The time for which they paused the link.", names, seconds)

    def _jobs(self, rights: Rights) -> Iterator[bytes]:
        monitor = self._service.monitor
        live = [kept.item for kept in monitor.jobs.live.values()]
        yield family(
            "jobs",
            "Jobs that have used RDMA.",
            ("state",),
            [(("live",), len(live)), (("ended",), monitor.jobs.count() - len(live))],
        )
        shown = (job for job in live if _may_name(rights, job.id, job.uid))
        largest = heapq.nlargest(MAX_JOB_SERIES, shown, key=lambda job: (job.pinned_bytes, job.qps, job.connections))
        objects = (
            ((printable(job.id), kind), count)
            for job in largest
            for kind, count in (("qp", job.qps), ("cq", job.cqs), ("mr", job.mrs))
        )
        yield family("job_objects", f"Objects of the {MAX_JOB_SERIES} largest live jobs.", ("job_id", "kind"), objects)
        pinned = (((printable(job.id),), job.pinned_bytes) for job in largest)
        yield family("job_pinned_bytes", "Their pinned memory.", ("job_id",), pinned)
        totals, by_kind = monitor.incidents.totals, Counter[tuple[str, ...]]()
        for (kind, _, cause), count in totals.items():
            by_kind[kind, cause] += count
        yield family("incidents_total", "Things that went wrong.", ("kind", "cause"), by_kind.items())
        yield family(
            "job_incident_timestamp_seconds",
            f"The first incident of each cause within the last hour, for the {MAX_JOB_SERIES} latest jobs.",
            ("job_id", "cause"),
            self._first_incidents(rights).items(),
        )
        refused = (((call, cause), count) for (kind, call, cause), count in totals.items() if kind == "refused")
        yield family("refusals_total", "Verbs calls that were refused.", ("call", "cause"), refused)
        yield single("tracing", "1 while the kernel's refusals are recorded.", monitor.canary.tracing.is_on)
        yield single("trace_records_lost_total", "Records that found no room.", self._service.root.records_lost)

    def _first_incidents(self, rights: Rights) -> dict[tuple[str, ...], float]:
        since, by_job = time.time() - HOUR_SECONDS, defaultdict[str, dict[str, float]](dict)
        for each in (kept.item for kept in self._service.monitor.incidents.of_job(None)):
            if each.job and each.time > since and not each.handled and _may_name(rights, each.job, each.uid):
                by_job[each.job].setdefault(each.cause, each.first_time)
        latest = heapq.nlargest(MAX_JOB_SERIES, by_job, key=lambda job: max(by_job[job].values()))
        return {(printable(job), cause): at for job in latest for cause, at in by_job[job].items()}

    def _quotas(self, rights: Rights) -> Iterator[bytes]:
        """A quota or a cgroup that names a user is only numbered, for those who may not see users."""
        ratios: dict[tuple[str, ...], float] = {}
        for number, quota in enumerate((each.fullest() for each in self._service.books.quotas), 1):
            settings = quota.settings
            is_private = settings.user is not None or settings.holder or "user-" in (settings.cgroup or "")
            name = f"quota {number}" if is_private and not rights.sees_all else printable(settings.subject)
            if settings.connections:
                ratios[name, "connections"] = quota.connections / settings.connections
            if settings.bytes and quota.budget.limit_bytes:
                ratios[name, "bytes"] = quota.budget.used_bytes / quota.budget.limit_bytes
        limits = [
            each for entry in self._service.monitor.census.entries() if entry.seen for each in entry.seen.cgroup_limits
        ]
        of_cgroups: dict[tuple[str, ...], float] = {}
        for each in sorted((each for each in limits if each.limit), key=lambda each: each.used / each.limit):
            path = each.cgroup if rights.sees_all or "/user-" not in each.cgroup else "/user.slice/*"
            of_cgroups[printable(f"cgroup {path}"), each.resource] = each.used / each.limit
        ratios |= dict(heapq.nlargest(MAX_JOB_SERIES, of_cgroups.items(), key=itemgetter(1)))
        yield family(
            "quota_used_ratio", "Of a quota's limit, or of a cgroup's rdma.max.", ("quota", "resource"), ratios.items()
        )

    def _mads(self) -> Iterator[bytes]:
        mads = self._service.mads
        queues: dict[str, list[MadQueue]] = {device.name: [] for device in self._service.broker.devices.by_id.values()}
        for subscriber in mads.by_id.values():
            queues.setdefault(subscriber.exchange.name, []).append(subscriber.queue)

        def by_device(name: str, description: str, value: Callable[[list[MadQueue]], int], ended: str = "") -> bytes:
            samples = (((device,), value(each) + mads.ended[ended, device]) for device, each in queues.items())
            return family(f"mad_{name}", description, ("device",), samples)

        yield by_device("subscriptions", "MAD subscriptions.", len)
        yield by_device("queued", "MADs that wait for their subscribers.", lambda each: sum(map(len, each)))
        yield by_device(
            "queued_bytes",
            "The memory that they take.",
            lambda each: sum(q.unsolicited_bytes + q.own_bytes for q in each),
        )
        yield by_device(
            "high_water",
            "The greatest depth of a present queue.",
            lambda each: max((q.high_water for q in each), default=0),
        )
        yield by_device(
            "received_total",
            "Arrivals, once for each subscriber.",
            lambda each: sum(q.received for q in each),
            "received",
        )
        yield by_device(
            "dropped_total", "Arrivals that found no room.", lambda each: sum(q.dropped for q in each), "dropped"
        )
        yield by_device(
            "timeouts_total", "Requests that got no answer.", lambda each: sum(q.timeouts for q in each), "timeouts"
        )
        yield single("mad_limit_bytes", "The bound on all MAD queues together.", mads.budget.limit_bytes)

    def _connections(self) -> Iterator[bytes]:
        books = self._service.books
        on_rdma = [((booked.device.name, "rdma"), booked.connections) for booked in books.devices.values()]
        samples = [*on_rdma, (("", "tcp"), books.tcp_connections)]
        yield family("connections", "Connections in the books.", ("device", "transport"), samples)
        fallbacks = (((reason,), books.fallbacks[reason]) for reason in Reason)
        yield family("fallbacks_total", "Times that a connection went to TCP.", ("reason",), fallbacks)
        pins_refused = (((reason,), books.pins_refused[reason]) for reason in Reason)
        yield family("pins_refused_total", "Refused registrations of programs' own buffers.", ("reason",), pins_refused)
        yield family("sizing_steps_total", "Rungs refused.", ("device", "reason"), books.sizing_steps.items())
        yield single("holders", "Holders in the books.", sum(each.holds_something for each in books.holders.values()))
        yield single("event_listeners_cut_off_total", "Listeners that read too slowly.", books.events.listeners_cut_off)

    def _devices(self) -> Iterator[bytes]:
        broker = self._service.broker
        devices = list(broker.books.devices.values())
        identities = (
            ((each.name, each.driver, str(each.simulated).lower()), 1) for each in broker.devices.by_id.values()
        )
        yield family("device_info", "Devices in the pool.", ("device", "driver", "simulated"), identities)
        for name, description, values in (
            ("device_usable", "1 if it can get grants.", [not broker.devices.why_unusable(p.device) for p in devices]),
            ("device_resting", "1 while it is rested for failing.", [booked.rests > 0 for booked in devices]),
            ("setups_in_flight", "Offers not yet confirmed.", [len(booked.gate.in_flight) for booked in devices]),
            ("setups_waiting", "Setups that wait for admission.", [booked.gate.waiting for booked in devices]),
        ):
            yield family(name, description, ("device",), zip([(p.device.name,) for p in devices], values, strict=True))

    def _headroom(self) -> Iterator[bytes]:
        devices = self._service.broker.devices.by_id.values()
        up = (
            ((each.name, str(port.number)), port.state == "active") for each in devices for port in each.ports.values()
        )
        yield family("port_up", "1 while the port is active.", ("device", "port"), up)
        used: dict[tuple[str, ...], int] = {}
        limits: dict[tuple[str, ...], int] = {}
        for name, account in ((each.name, each.account) for each in devices if each.account.max_qp):
            used[name, "qp"], limits[name, "qp"] = account.qps + account.unmanaged_qps, account.max_qp
            used[name, "mr"], limits[name, "mr"] = account.mrs + account.unmanaged_mrs, account.max_mr
        yield family("device_objects", "In use by everybody; a lower bound.", ("device", "kind"), used.items())
        yield family("device_objects_limit", "What the device says it can have.", ("device", "kind"), limits.items())
        stale = (((name,), value) for name, value in self._ports.stale.items())
        yield family("device_stale", "1 if its counters could not be read in time.", ("device",), stale)
        failures = (((name,), count) for name, count in self._ports.failed_reads.items())
        yield family("sysfs_read_errors_total", "Counter files that failed to read.", ("device",), failures)

    def _memory(self, rights: Rights) -> Iterator[bytes]:
        books = self._service.books
        queues, pool = books.ledger.queues, views.pool(self._service.broker, self._service.reserve, rights, holders=0)
        yield single("queue_memory_used_bytes", "Memory of granted queues.", queues.used_bytes)
        yield single("queue_memory_limit_bytes", "The queue memory budget.", queues.limit_bytes)
        yield single("pool_used_bytes", "Blocks that connections hold.", pool.used_bytes)
        yield single("pool_held_bytes", "Whole slabs that holders have.", pool.held_bytes)
        yield single("pool_limit_bytes", "The limit on slabs held.", pool.limit_bytes)
        ratios = [(("queue_memory",), queues.fullest_ratio), (("pool",), books.ledger.slabs.fullest_ratio)]
        yield family("budget_used_ratio", "Of the whole or of a user's share, whichever is more.", ("budget",), ratios)
        yield single("pool_reserve_bytes", "Slabs faulted in and not yet handed out.", pool.reserve_bytes)
        yield single("pool_slabs_made_total", "Slabs given to holders.", pool.slabs_made)
        yield single("pool_registrations_made_total", "Registrations of a slab on a device.", pool.registrations_made)
        # A process is labelled by its command, since a pid would make a new series of every run.
        by_holder = Counter[str]()
        for holder in (each for each in books.holders.values() if rights.may_see(each.uid)):
            name = holder.name if holder.pid is None else holder.facts.command or "unknown"
            by_holder[printable(name)] += holder.account.pool.used_bytes
        largest = (((name,), used) for name, used in by_holder.most_common(MAX_HOLDER_SERIES) if used)
        yield family(
            "pool_holder_used_bytes", f"Blocks of the {MAX_HOLDER_SERIES} largest holders.", ("holder",), largest
        )
