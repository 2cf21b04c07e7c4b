import pytest

from rdmad.diagnosis.advice import memlock_fix
from rdmad.protocol.identity import job_of, short_id

POD = "12345678-1234-1234-1234-123456789abc"
SLICE = f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{POD.replace('-', '_')}.slice"
CONTAINER = "ab" * 32
STEPD = "/system.slice/slurmstepd.scope"


@pytest.mark.parametrize(
    ("paths", "job_id", "advice"),
    [
        ([f"{STEPD}/job_4711/step_0/user/task_0"], "slurm:4711", "slurmd.service"),
        (["/system.slice/n1_slurmstepd.scope/job_1/step_0"], "slurm:1", "slurmd.service"),
        ([f"{STEPD}/s7ABCDEFGH2K00/step_0/user/task_0"], "slurm:s7ABCDEFGH2K00", "slurmd.service"),
        (["/slurm/uid_1000/job_42/step_0"], "slurm:42", "slurmd.service"),
        (["/system.slice/slurmd.service", "/slurm_n1/uid_1000/job_42/step_0"], "slurm:42", "slurmd.service"),
        ([f"{STEPD}/system"], "unit:slurmstepd.scope", "limits.conf"),
        (["/system.slice/pbs.service", "/pbs_jobs.service/jobid/12[3].head"], "pbs:12[3].head", "pbs_mom"),
        ([f"{SLICE}/cri-containerd-{CONTAINER}.scope"], f"pod:{POD}", "containerd.service"),
        ([f"/kubepods/besteffort/pod{POD}/{CONTAINER}"], f"pod:{POD}", "containerd.service"),
        ([f"/system.slice/docker-{CONTAINER}.scope"], f"container:{CONTAINER}", "--ulimit memlock"),
        (["/system.slice/containerd.service", f"/docker/{CONTAINER}"], f"container:{CONTAINER}", "docker run --ulimit"),
        ([f"/machine.slice/libpod-{CONTAINER}.scope/container"], f"container:{CONTAINER}", "--ulimit memlock"),
        (["/system.slice/train.service/payload"], "unit:train.service", "systemctl edit train.service"),
        (["/user.slice/user-1000.slice/session-3.scope"], "unit:session-3.scope", "limits.conf"),
        # Root in a container, and a user under their own manager, name cgroups as they like.
        ([f"{SLICE}/crio-{CONTAINER}.scope{STEPD}/job_106"], f"pod:{POD}", "crio.service"),
        ([f"/user.slice/user-7.slice/user@7.service{STEPD}/job_106"], "unit:user@7.service", "user.conf"),
        (["/system.slice/mine.service/slurm/job_106"], "unit:mine.service", "mine.service"),
        (["/"], None, "limits.conf"),
    ],
)
def test_a_processs_cgroups_name_its_job_and_where_its_limit_is_set(paths, job_id, advice):
    job = job_of(tuple(paths))
    assert (job and job.id) == job_id
    assert advice in memlock_fix(job) and "pbs_jobs" not in memlock_fix(job)
    assert not job or job_of((job.cgroup,)) == job


def test_only_long_ids_are_shortened():
    ids = [f"pod:{POD}", f"container:{CONTAINER}", "container:web", "slurm:1"]
    assert list(map(short_id, ids)) == ["pod:12345678", "container:abababababab", "container:web", "slurm:1"]
