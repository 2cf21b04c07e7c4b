"""How to raise a limit, which depends on what started the program; and how to have it use another GID or device."""

from collections.abc import Mapping

from rdmad.protocol.devices import Gid
from rdmad.protocol.identity import JobName, Launcher

_GID_TYPES = {"ib": "InfiniBand", "roce_v1": "RoCE v1", "roce_v2": "RoCE v2"}
_GID_SETTINGS = ("NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX", "FI_VERBS_GID_IDX", "MC_GID_INDEX")

MEMLOCK_FIXES = {
    Launcher.SLURM: (
        "Set LimitMEMLOCK=infinity on slurmd.service and restart it. Set PropagateResourceLimitsExcept=MEMLOCK in "
        "slurm.conf, or jobs take the limit of the shell that submitted them."
    ),
    Launcher.PBS: (
        "A PBS job inherits the limit from pbs_mom: set LimitMEMLOCK=infinity on the unit that starts it, usually "
        "pbs.service, and restart that."
    ),
    Launcher.POD: (
        "A pod inherits the limit from its runtime, and ulimit cannot raise it: set LimitMEMLOCK=infinity "
        "on containerd.service or crio.service, restart that, and start the pod anew."
    ),
    Launcher.DOCKER: (
        "Start the container with `docker run --ulimit memlock=-1:-1`, or set memlock in default-ulimits in "
        "/etc/docker/daemon.json."
    ),
    Launcher.CONTAINER: (
        "Start the container with `--ulimit memlock=-1:-1`, or set LimitMEMLOCK=infinity on its runtime's unit."
    ),
    Launcher.USER_MANAGER: (
        "Run `systemctl edit user@.service` and set LimitMEMLOCK=infinity. Set DefaultLimitMEMLOCK=infinity in "
        "/etc/systemd/user.conf too, and log in anew."
    ),
    Launcher.LOGIN: (
        "Set memlock to unlimited in /etc/security/limits.conf and log in anew; under a service or in a container, set "
        "LimitMEMLOCK=infinity on the parent unit."
    ),
}


def memlock_fix(job: JobName | None, live_pid: int | None = None, unit_limits: Mapping[str, int | None] = {}) -> str:
    """`unit_limits` are those that units have now, where None is no limit."""
    if job and job.launcher is Launcher.SERVICE:
        if unit_limits.get(job.key, 0) is None:
            return f"{job.key} has LimitMEMLOCK=infinity now, but this process does not: restart the unit."
        return f"Run `systemctl edit {job.key}`, set LimitMEMLOCK=infinity, and restart. limits.conf is no help."
    launcher = job.launcher if job else Launcher.LOGIN
    for_now = f" For now: prlimit --pid {live_pid} --memlock=unlimited"
    return MEMLOCK_FIXES[launcher] + for_now * bool(live_pid and launcher is Launcher.LOGIN)


def cgroup_fix(cgroup: str, resource: str) -> str:
    return (
        f"Raise {resource} in rdmad's [[quota]] for {cgroup}, or else in that cgroup's rdma.max. "
        "`rdmactl jobs` shows who holds what."
    )


def gid_text(gid: Gid) -> str:
    return f"index {gid.index} ({gid.plain_address}, {_GID_TYPES[gid.type]})"


def gid_fix(gid: Gid) -> str:
    settings = ", ".join(f"{name}={gid.index}" for name in _GID_SETTINGS)
    return f"Use GID {gid_text(gid)}. The settings of NCCL, UCX, libfabric and Mooncake are {settings}."


def device_fix(subject: str) -> str:
    """NCCL takes a name as a prefix, unless it starts with an equals sign."""
    device, _, port = subject.rpartition("/")
    return (
        f"This node reaches that peer through {subject}, so use that. The settings of NCCL, UCX, libfabric and "
        f"Mooncake are NCCL_IB_HCA=={device}:{port}, UCX_NET_DEVICES={device}:{port}, FI_VERBS_DEVICE_NAME={device}, "
        f"MC_TE_FILTERS={device}."
    )


def mtu_fix(mtu: int | None) -> str:
    return (
        f"Give both ends' interfaces the same MTU, or have the program use {mtu} at both. The settings of UCX and "
        f"Mooncake are UCX_IB_PATH_MTU={mtu}, MC_MTU={mtu}."
    )
