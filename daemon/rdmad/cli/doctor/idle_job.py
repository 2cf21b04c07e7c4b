"""Looks at a live job that has connected nothing, from its own side. It needs the rights to that job's processes."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from rdmad.diagnosis.classifier import CATALOGUE
from rdmad.host import networks, pods, process, sysfs
from rdmad.protocol.devices import Device
from rdmad.protocol.identity import Launcher, is_named, job_of
from rdmad.protocol.incidents import Incident
from rdmad.protocol.jobs import Job, new_job
from rdmad.verbs.profiles import PROVIDER_NAMES

MAX_ENVIRONMENT_BYTES = 1 << 20
MAX_FOLDERS = 64

_LIBRARY_FOLDERS = ("usr/lib64", "usr/lib", "lib64", "lib", "usr/local/lib", "usr/local/lib64")


def _youngest_process(text: str) -> tuple[int, process.Facts, Job] | None:
    """A pod's oldest is only a placeholder, with no files."""
    pod_names, found = pods.pod_names(), []
    for pid in (int(name) for name in sysfs.names_in("/proc") if name.isdecimal() and int(name) != os.getpid()):
        facts = process.read_facts(pid)
        if not (name := job_of(facts.place.vouched)) or not facts.started:
            continue
        pod_name = pod_names.get(name.key, "") if name.launcher is Launcher.POD else ""
        if is_named(text, name.id, pod_name) and os.geteuid() in (0, facts.uid):
            who = {"name": pod_name or facts.command or "", "user": facts.user, "uid": facts.uid, "cgroup": name.cgroup}
            found.append((pid, facts, new_job(name.id, time.time()).model_copy(update=who)))
    return max(found, key=lambda each: each[1].started or 0, default=None)


def _library_folders(pid: int) -> list[Path]:
    """Wherever it has loaded a library from, too, which finds those of conda and of wheels."""
    own = Path(f"/proc/{pid}")
    with (own / "environ").open("rb") as file:
        paths = re.findall(r"(?:^|\0)LD_LIBRARY_PATH=([^\0]*)", os.fsdecode(file.read(MAX_ENVIRONMENT_BYTES)))
    loaded = re.findall(r" (/.*)/lib[^/]*\.so[^/]*$", os.fsdecode((own / "maps").read_bytes()), re.MULTILINE)
    usual = [each for base in _LIBRARY_FOLDERS for each in (base, f"{base}/{os.uname().machine}-linux-gnu")]
    names = dict.fromkeys([*usual, *":".join(paths).split(":"), *loaded])
    return [own / "root" / name.lstrip("/") for name in list(names)[:MAX_FOLDERS] if name]


def _lacks(pid: int, devices: list[Device]) -> Iterator[tuple[str, str]]:
    """Causes, with their evidence."""
    files = sysfs.names_in(f"/proc/{pid}/root/dev/infiniband")
    folders = _library_folders(pid)
    libraries = [
        name for folder in folders for each in (folder, folder / "libibverbs") for name in sysfs.names_in(each)
    ]
    if not any(name.startswith(("libibverbs.so", "libibverbs-")) for name in libraries):
        yield "provider_missing", "It has no libibverbs in the usual folders, or on its LD_LIBRARY_PATH."
    else:
        providers = {PROVIDER_NAMES.get(each.driver, each.driver) for each in devices}
        if not any(name.startswith(f"lib{each}") for each in providers for name in libraries):
            yield "provider_missing", f"Its libibverbs has no provider for {' or '.join(sorted(providers))}."
    if not any(name.startswith("uverbs") for name in files):
        yield "device_denied", "It has no device's file in /dev/infiniband."
    gids, network = [gid for each in devices for port in each.ports for gid in port.gids], networks.network_of(pid)
    if network and not any(gid.type == "ib" or gid.plain_address in network.addresses for gid in gids):
        yield "gid_unusable", "None of the GIDs that this node shows is an address of its network namespace."


def look_at(text: str, devices: list[Device]) -> tuple[Job, list[Incident]] | None:
    """Blocks. None if the caller has no process in such a job. What it finds is not stored."""
    if not (found := _youngest_process(text)):
        return None
    pid, facts, job = found
    now, real = time.time(), [each for each in devices if not each.simulated]
    try:
        lacks = list(_lacks(pid, real)) if real else [("no_device", "This node has no RDMA device.")]
    except OSError:
        lacks = []  # It has ended, or keeps its files from its own user.
    who = {"pid": pid, "command": facts.command, "user": facts.user, "uid": facts.uid, "cgroup": facts.cgroup}
    return job, [
        Incident.without_call(
            now,
            "setup_failed",
            cause,
            f"It has connected no QP. {words}",
            CATALOGUE[cause].fix,
            job=job.id,
            certain=False,
            **who,
        )
        for cause, words in lacks
    ]
