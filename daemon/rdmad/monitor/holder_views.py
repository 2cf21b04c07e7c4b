"""A holder as the fronts show it: the books and the kernel's counts side by side, never added to each other."""

import operator
from collections import Counter

from rdmad.host.process import Facts
from rdmad.monitor.census import Entry, Sighting
from rdmad.policy.ledger import HolderAccount
from rdmad.protocol import usage
from rdmad.protocol.identity import Launcher, job_of

_ranked = operator.itemgetter(*usage.HOLDER_RANK)
_NO_OBJECTS = dict.fromkeys(("qp", "cq", "mr"), 0)


def _on_device(seen: Sighting, name: str, objects: Counter[str]) -> usage.HolderOnDevice:
    use, limits = seen.cgroup_use.get(name, {}), [each for each in seen.cgroup_limits if each.device == name]
    return usage.HolderOnDevice(
        device=name,
        contexts=objects["ctx"],
        pds=objects["pd"],
        qps=objects["qp"],
        cqs=objects["cq"],
        mrs=objects["mr"],
        mr_bytes=objects["mr_bytes"],
        cgroup_current={key: value or 0 for key, value in use.items()} | {each.resource: each.used for each in limits},
        cgroup_max={each.resource: each.limit for each in limits},
        cgroup_limits=limits,
    )


def _unit(facts: Facts) -> str | None:
    parts = (part for path in facts.place.paths for part in path.split("/")[::-1])
    return next((part for part in parts if part.endswith((".service", ".scope"))), None)


def who(facts: Facts) -> dict[str, str | None]:
    job = job_of(facts.place.vouched)
    return {"command": facts.command, "user": facts.user, "job": job.id if job else None}


def texts(entry: Entry) -> tuple[str | None, ...]:
    facts = entry.facts
    return entry.name, *who(facts).values(), _unit(facts)


def _figures(entry: Entry) -> dict[str, int]:
    managed, objects = entry.managed, entry.objects if entry.seen else _NO_OBJECTS
    return {
        "pinned_bytes": 0 if entry.exited_at else entry.facts.pinned_bytes,
        "locked_bytes": managed.account.locked_bytes if managed else 0,
        "granted_bytes": managed.account.charged_bytes if managed else 0,
        "connections": managed.connections if managed else 0,
        "qps": objects["qp"],
        "cqs": objects["cq"],
        "mrs": objects["mr"],
    }


def rank(entry: Entry) -> tuple[int, ...]:
    """The largest of the live, and the latest of those that exited."""
    return (entry.serial,) if entry.exited_at else _ranked(_figures(entry))


def holder(entry: Entry) -> usage.Holder:
    managed, seen = entry.managed, entry.seen
    facts, job = entry.facts, job_of(entry.facts.place.vouched)
    account = managed.account if managed else HolderAccount()
    pid = managed.pid if managed else seen.owner if seen and isinstance(seen.owner, int) else None
    peaks = seen.peaks if seen else Counter[str]()
    return usage.Holder(
        name=entry.name,
        kind="process" if pid else "http" if managed else "kernel",
        state="live" if entry.exited_at is None else "exited",
        exited_at=entry.exited_at,
        managed=managed is not None,
        pid=pid,
        uid=entry.uid,
        user=facts.user,
        command=facts.command,
        cgroup=facts.cgroup,
        job=job.id if job else None,
        job_cgroup=job.cgroup if job else None,
        unit=_unit(facts),
        slurm_job=job.key if job and job.launcher is Launcher.SLURM else None,
        pod=job.key if job and job.launcher is Launcher.POD else None,
        queue_bytes=account.queue_bytes,
        used_bytes=account.pool.used_bytes,
        slabs=len(account.pool.slabs),
        registered_bytes=account.pinned_bytes,
        pins_refused=managed.pins_refused if managed else 0,
        last_pin_refusal=managed.last_pin_refusal.detail if managed and managed.last_pin_refusal else None,
        memlock_limit_bytes=facts.memlock_limit_bytes,
        memlock_exempt=facts.memlock_exempt,
        **_figures(entry),
        mr_bytes=entry.objects["mr_bytes"],
        devices=[_on_device(seen, name, counts) for name, counts in seen.objects.items()] if seen else [],
        peak=usage.Peaks(
            connections=managed.peak_connections if managed else 0,
            locked_bytes=managed.peak_locked_bytes if managed else 0,
            qps=peaks["qp"],
            cqs=peaks["cq"],
            mrs=peaks["mr"],
            mr_bytes=peaks["mr_bytes"],
            pinned_bytes=peaks["pinned_bytes"],
        ),
    )
