"""How to raise a limit. Where that is done depends on what started the program."""

from collections.abc import Mapping

from rdmad.protocol.identity import JobName, Launcher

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
