"""A process's cgroups, and the rdma controller, on cgroup v1, v2 and hybrid hosts."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rdmad.host import sysfs
from rdmad.protocol.usage import CgroupLimit

ROOT = Path("/sys/fs/cgroup")
MAX_CGROUPS_WALKED = 20_000

Table = dict[str, dict[str, int | None]]  # device, then hca_handle or hca_object. None stands for "max".


class Place(NamedTuple):
    """Where a process is, in each hierarchy. Cgroup v2 comes first."""

    paths: tuple[str, ...] = ()
    vouched: tuple[str, ...] = ()
    rdma: str | None = None  # In the hierarchy that has that controller.


def _is_v2(folder: Path) -> bool:
    return "cgroup.controllers" in sysfs.names_in(folder)


def _hierarchies(root: Path) -> list[Path]:
    """Where they are mounted."""
    mounts = [] if _is_v2(root) else [root / name for name in sysfs.names_in(root)]
    return [each for each in mounts if os.access(each / "cgroup.procs", os.F_OK) and not each.is_symlink()] or [root]


def rdma_root(root: Path) -> Path:
    mounts = _hierarchies(root)
    return next((each for each in (root / "rdma", root / "unified") if each in mounts), root)


def vouched_part(path: str, is_roots: Callable[[str], bool]) -> str:
    """As much of the path as only root can have named. A name is chosen by whoever may write to the folder above it."""
    whole = PurePosixPath(path)
    return str(next((each for each in reversed(whole.parents) if not is_roots(str(each))), whole))


def only_root_may_write(owner_uid: int, mode: int) -> bool:
    return owner_uid == 0 and not mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_roots(mount: Path, cgroup: str) -> bool:
    try:
        found = (mount / cgroup.lstrip("/")).stat()
    except OSError:
        return True  # It has just gone, or is not mounted here.
    return cgroup == "/" or only_root_may_write(found.st_uid, found.st_mode)


def place_of(root: Path, membership: str) -> Place:
    """`membership` is the text of /proc/PID/cgroup."""
    by_controllers = dict(sorted(re.findall(r"^\d+:([^:]*):(.*)$", membership, re.MULTILINE)))
    v2 = root if len(by_controllers) == 1 else root / "unified"
    below_root = {names: path for names, path in by_controllers.items() if path != "/"}
    vouched = (
        vouched_part(path, partial(_is_roots, root / names.removeprefix("name=") if names else v2))
        for names, path in below_root.items()
    )
    return Place(
        tuple(dict.fromkeys((below_root or by_controllers).values())),
        tuple(dict.fromkeys(vouched)),
        by_controllers.get("rdma", by_controllers.get("")),
    )


def exists(root: Path, cgroup: str) -> bool:
    return any(os.path.isdir(f"{mount}{cgroup}") for mount in _hierarchies(root))  # noqa: PTH112


def a_process_in(root: Path, cgroup: str) -> int | None:
    """Or in one below it; 0 if it is in another pid namespace. Cgroup v1 has no file that says if there is any."""
    with contextlib.suppress(ValueError):
        walks = (os.walk(f"{mount}{cgroup}") for mount in _hierarchies(root))
        for folder, _, _ in itertools.islice(itertools.chain.from_iterable(walks), MAX_CGROUPS_WALKED):
            if (pid := sysfs.read_number(f"{folder}/cgroup.procs")) is not None:
                return pid
    return None


def is_populated(root: Path, cgroup: str) -> bool:
    return a_process_in(root, cgroup) is not None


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


def limits_of(root: Path, cgroup: str) -> list[CgroupLimit]:
    """Its own, with its use. `root` is that of the rdma controller."""
    limits = read_table(root, cgroup, "rdma.max")
    set_ones = [(device, *item) for device, by in limits.items() for item in by.items() if item[1] is not None]
    use = read_table(root, cgroup, "rdma.current") if set_ones else {}
    return [
        CgroupLimit(
            cgroup=cgroup, device=device, resource=key, used=use.get(device, {}).get(key) or 0, limit=limit or 0
        )
        for device, key, limit in set_ones
    ]


def tightest_limits_over(root: Path, cgroup: str) -> list[CgroupLimit]:
    """For each device and resource, the one with least room among its own and its ancestors'."""
    path = PurePosixPath(cgroup)
    limits = [limit for each in (path, *path.parents) for limit in limits_of(root, str(each))]
    roomiest_first = sorted(limits, key=lambda each: each.used - each.limit)
    return list({(each.device, each.resource): each for each in roomiest_first}.values())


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
