"""The rdma controller of cgroup v2, and what a cgroup's path says of a job."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rdmad.host import sysfs

ROOT = Path("/sys/fs/cgroup")
MAX_CGROUPS_WALKED = 20_000

Table = dict[str, dict[str, int | None]]  # device, then hca_handle or hca_object. None stands for "max".


class Job(NamedTuple):
    unit: str | None
    slurm_job: str | None
    pod: str | None


def job_of(cgroup: str) -> Job:
    units = [part for part in cgroup.split("/") if part.endswith((".service", ".scope"))]
    slurm = re.search(r"slurm[^/]*/(?:.*/)?job_(\w+)", cgroup)
    pod = re.search(r"kubepods.*pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})", cgroup)
    return Job(units[-1] if units else None, slurm[1] if slurm else None, pod[1].replace("_", "-") if pod else None)


def read_table(root: Path, cgroup: str, file: str) -> Table:
    """`rdma.max` or `rdma.current`. It is empty where the controller is off."""
    try:
        lines = (root / cgroup.lstrip("/") / file).read_text().splitlines()
    except OSError:
        return {}
    return {
        line.split()[0]: {
            key: None if value == "max" else int(value) for key, value in re.findall(r"(\w+)=(max|\d+)", line)
        }
        for line in lines
        if line.strip()
    }


def with_controller(root: Path) -> Iterator[str]:
    """The cgroups that have the rdma controller. One that lacks it has no child that has it."""
    unvisited = [""]
    for _ in range(MAX_CGROUPS_WALKED):
        if not unvisited:
            return
        parent = unvisited.pop()
        for name in sysfs.names_in(f"{root}{parent}"):
            if Path(f"{root}{parent}/{name}/rdma.max").exists():
                unvisited.append(f"{parent}/{name}")
                yield unvisited[-1]


def set_limits(root: Path, cgroup: str, wanted: Table) -> list[str]:
    """Writes what differs, and returns those devices. A cgroup that does not exist is left for later."""
    folder = root / cgroup.lstrip("/")
    if not folder.is_dir():
        return []
    if not (folder / "rdma.max").exists():
        # This limits nothing in the ancestors, but the file appears only if each of them hands the controller down.
        for ancestor in reversed(folder.relative_to(root).parents):
            control = root / ancestor / "cgroup.subtree_control"
            if "rdma" not in control.read_text().split():
                control.write_text("+rdma")
    present = read_table(root, cgroup, "rdma.max")
    changed = [
        name for name, limits in wanted.items() if name in present and not limits.items() <= present[name].items()
    ]
    for name in changed:
        values = " ".join(f"{key}={'max' if value is None else value}" for key, value in wanted[name].items())
        (folder / "rdma.max").write_text(f"{name} {values}")
    return changed
