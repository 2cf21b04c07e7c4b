"""Who a holder is, and which job a cgroup's path names."""

import functools
import re
from enum import StrEnum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

MAX_PATHS_CACHED = 4096


class Launcher(StrEnum):
    """What started a job, and so where its limits come from."""

    SLURM = auto()
    PBS = auto()
    POD = auto()
    DOCKER = auto()
    CONTAINER = auto()
    SERVICE = auto()
    USER_MANAGER = auto()
    LOGIN = auto()


class Identity(NamedTuple):
    http_name: str | None = None
    uid: int | None = None
    user: str | None = None
    cgroups: tuple[str, ...] = ()  # One for each hierarchy.
    job: str | None = None


def is_within(cgroup: str, ancestor: str) -> bool:
    return f"{cgroup}/".startswith(f"{ancestor}/")


class JobName(NamedTuple):
    id: str
    launcher: Launcher
    cgroup: str

    @property
    def key(self) -> str:
        """The id without its kind."""
        return self.id.partition(":")[2]


_UUID = r"[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12}"

# Each matches up to the end of the job's own cgroup.
_SCHEDULED = [
    (kind, launcher, re.compile(f"{pattern}(?=/|$)"))
    for kind, launcher, pattern in (
        ("slurm", Launcher.SLURM, r"^/slurm(?:_[^/]+)?(?:/uid_\d+)?/job_(\d+)"),
        ("slurm", Launcher.SLURM, r"/(?:[^/]+_)?slurmstepd\.scope/(?:job_|(?=s[0-9A-Z]{13}\b))(\w+)"),
        ("pbs", Launcher.PBS, r"/pbs\w*\.service/job(?:id|s)/([^/]+)"),
        ("pod", Launcher.POD, rf"kubepods.*?pod({_UUID})[^/]*"),
        ("container", Launcher.DOCKER, r"/docker[-/]([0-9a-f]{64})(?:\.scope)?"),
        ("container", Launcher.CONTAINER, r"/(?:[a-z-]+-)?([0-9a-f]{64})(?:\.scope)?"),
        ("container", Launcher.CONTAINER, r"^/lxc(?:\.payload\.|/)([^/]+)"),
    )
]
_UNIT = re.compile(r"/([^/]+\.(?:service|scope))(?=/|$)")
# Whoever owns the cgroups below this, they are a user's own.
_BELOW_USER_MANAGER = re.compile(r"(/user@\d+\.service)/.*", re.DOTALL)


def _scheduled(path: str) -> JobName | None:
    """The outermost, since root inside a container may name the cgroups there as it likes."""
    found = [
        JobName(f"{kind}:{match[1].replace('_', '-') if kind == 'pod' else match[1]}", launcher, path[: match.end()])
        for kind, launcher, pattern in _SCHEDULED
        if (match := pattern.search(path))
    ]
    return min(found, key=lambda job: len(job.cgroup), default=None)


def _unit(path: str) -> JobName | None:
    if not (match := _UNIT.search(path)):
        return None
    name = match[1]
    service = Launcher.USER_MANAGER if name.startswith("user@") else Launcher.SERVICE
    return JobName(f"unit:{name}", service if name.endswith(".service") else Launcher.LOGIN, path[: match.end()])


@functools.lru_cache(MAX_PATHS_CACHED)
def job_of(vouched_cgroups: tuple[str, ...]) -> JobName | None:
    """A process has one path for each hierarchy. On cgroup v1, a Slurm job is still in slurmd's unit in one of them."""
    paths = [_BELOW_USER_MANAGER.sub(r"\1", path) for path in vouched_cgroups]
    return next(filter(None, (find(path) for find in (_scheduled, _unit) for path in paths)), None)


def short_id(job_id: str) -> str:
    """For people. The daemon takes it in place of the whole id."""
    return re.sub(r"^(pod:[0-9a-f]{8}|container:[0-9a-f]{12})[0-9a-f-]{24,}$", r"\1", job_id)


def is_pattern(text: str) -> bool:
    return "/" in text and any(each in text for each in "*?[")


def is_named(text: str, job_id: str, pod_name: str) -> bool:
    """By the id, with or without the kind; by the short id; or by a pod's NAMESPACE/NAME, or a pattern of those."""
    if any(text in (each, each.partition(":")[2]) for each in (job_id, short_id(job_id))):
        return True
    return job_id.startswith("pod:") and (fnmatchcase(pod_name, text) if is_pattern(text) else pod_name == text)
