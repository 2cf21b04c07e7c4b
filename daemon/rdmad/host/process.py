"""Who is on the other end of a socket, and what procfs says of a process."""

import mmap
import os
import pwd
import re
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from rdmad.host import cgroups, linux, sysfs
from rdmad.protocol.identity import Identity, job_of

_CREDENTIALS = struct.Struct("iII")
CAP_IPC_LOCK = 1 << 14
_PF_EXITING = 4
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # The kernel's fixed inode number for it.
_NODES = Path("/sys/devices/system/node")


class Credentials(NamedTuple):
    pid: int  # 0 if the process is outside our pid namespace
    uid: int
    gids: frozenset[int]


class Facts(NamedTuple):
    command: str | None = None
    memlock_limit_bytes: int | None = None  # None: it is unlimited, or cannot be read.
    memlock_exempt: bool = False
    pinned_bytes: int = 0
    numa_node: int | None = None
    uid: int | None = None
    user: str | None = None
    place: cgroups.Place = cgroups.Place()
    started: int | None = None  # None if there is no such process.
    real_uid: int | None = None  # `uid` is the effective one.

    @property
    def cgroup(self) -> str | None:
        return self.place.paths[0] if self.place.paths else None

    @property
    def identity(self) -> Identity:
        job = job_of(self.place.vouched)
        return Identity(None, self.uid, self.user, self.place.paths, job.id if job else None)

    @property
    def memlock_bytes(self) -> int | None:
        """The limit that binds it."""
        return None if self.memlock_exempt else self.memlock_limit_bytes


def _stat_fields(pid: int) -> list[str]:
    """From the state on, which is the third field."""
    return (sysfs.read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()


def is_exiting(pid: int) -> bool:
    """The kernel marks a process so before it closes its files."""
    fields = _stat_fields(pid)
    return not fields or bool(int(fields[6]) & _PF_EXITING)


def start_time(pid: int) -> int | None:
    """In ticks since boot. With the pid it names a process for good, since pids are used again."""
    fields = _stat_fields(pid)
    # A leader that has exited is a zombie even while its other threads run.
    return int(fields[19]) if fields and not (fields[0] in "ZX" and int(fields[17]) <= 1) else None


def process_of(thread_id: int) -> int:
    found = re.search(r"^Tgid:\s*(\d+)", sysfs.read(f"/proc/{thread_id}/status") or "", re.MULTILINE)
    return int(found[1]) if found else thread_id


def own_capabilities() -> int:
    found = re.search(r"^CapEff:\s*(\w+)", sysfs.read("/proc/self/status") or "", re.MULTILINE)
    return int(found[1], 16) if found else 0


def in_first_pid_namespace() -> bool:
    link = Path("/proc/self/ns/pid")
    return not link.exists() or link.stat().st_ino == _FIRST_PID_NAMESPACE


def user_name(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None


def groups_of(uid: int) -> frozenset[int]:
    """Blocks. Those that a login would have."""
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return frozenset()
    return frozenset(os.getgrouplist(user.pw_name, user.pw_gid))


def peer_credentials(sock: socket.socket) -> Credentials:
    """As they were when it connected."""
    pid, uid, gid = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return Credentials(pid, uid, frozenset({gid, *linux.peer_groups(sock.fileno())}))


def pinned_size(address: int, size_bytes: int) -> int:
    """The kernel pins whole pages. It is cut to 64 bits, as a size may be nonsense."""
    return min(-(-(address % mmap.PAGESIZE + size_bytes) // mmap.PAGESIZE) * mmap.PAGESIZE, (1 << 64) - 1)


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _numa_node(cpu_mask: int) -> int | None:
    """The node that has all of these CPUs, if there is one."""
    for name in sysfs.names_in(_NODES):
        mask = sysfs.read(_NODES / name / "cpumap") if re.fullmatch(r"node[0-9]+", name) else None
        if mask and not cpu_mask & ~int(mask.replace(",", ""), 16):
            return int(name.removeprefix("node"))
    return None


def read_facts(pid: int) -> Facts:
    """The limit is the live process's own, whatever limits.conf says today."""
    lines = (sysfs.read(f"/proc/{pid}/status") or "").split("\n")
    status = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    limit = re.search(r"^Max locked memory +([0-9]+)", sysfs.read(f"/proc/{pid}/limits") or "", re.MULTILINE)
    # The kernel honours the capability only in the first user namespace, which maps every uid.
    first_namespace = (sysfs.read(f"/proc/{pid}/uid_map") or "0 0 4294967295").split() == ["0", "0", "4294967295"]
    exempt = first_namespace and int(status.get("CapEff", "0"), 16) & CAP_IPC_LOCK
    cpus = status.get("Cpus_allowed", "").replace(",", "")
    uid = int(status["Uid"].split()[1]) if "Uid" in status else None
    return Facts(
        command=sysfs.read(f"/proc/{pid}/comm"),
        memlock_limit_bytes=int(limit[1]) if limit else None,
        memlock_exempt=bool(exempt),
        uid=uid,
        real_uid=int(status["Uid"].split()[0]) if "Uid" in status else None,
        user=None if uid is None else user_name(uid),
        place=cgroups.place_of(cgroups.ROOT, sysfs.read(f"/proc/{pid}/cgroup") or ""),
        started=start_time(pid),
        pinned_bytes=int(status.get("VmPin", "0").split()[0]) * 1024,
        numa_node=_numa_node(int(cpus, 16)) if cpus else None,
    )
