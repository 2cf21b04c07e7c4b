import os

import pytest

from rdmad.host import cgroups
from tests.support.sysfs import write_tree

JOB = "/slurm/uid_1000/job_42/step_0"
UNIT = "/system.slice/slurmd.service"


@pytest.mark.parametrize(
    ("membership", "place"),
    [
        (f"0::{UNIT}", ((UNIT,), (UNIT,), UNIT)),
        ("0::/", (("/",), (), "/")),
        (f"7:rdma:/\n6:memory:{JOB}\n5:cpu,cpuacct:{JOB}\n1:name=systemd:{UNIT}", ((JOB, UNIT), (JOB, UNIT), "/")),
        (f"6:memory:{JOB}\n1:name=systemd:{UNIT}\n0::{UNIT}", ((UNIT, JOB), (UNIT, JOB), UNIT)),
        ("", ((), (), None)),
    ],
    ids=["v2", "root", "v1", "hybrid", "gone"],
)
def test_every_hierarchy_counts(tmp_path, membership, place):
    assert cgroups.place_of(tmp_path, membership) == place


@pytest.mark.parametrize(("mount", "line"), [("", "0::"), ("memory", "6:memory:")])
def test_nothing_is_vouched_for_below_a_folder_that_another_user_can_write_to(tmp_path, mount, line):
    (tmp_path / mount / "a.slice/mine/slurmstepd.scope/job_106").mkdir(parents=True)
    (tmp_path / mount / "a.slice").chmod(0o755)
    (tmp_path / mount / "a.slice/mine").chmod(0o777)
    place = cgroups.place_of(tmp_path, f"{line}/a.slice/mine/slurmstepd.scope/job_106")
    assert place.vouched == ("/a.slice/mine" if os.geteuid() == 0 else "/a.slice",)


def test_on_v1_limits_come_from_the_rdma_hierarchy_and_the_tightest_ancestor(tmp_path):
    files = {"memory/cgroup.procs": "1", "rdma/cgroup.procs": "1", "memory/a/b/cgroup.procs": "7"}
    for cgroup, limit, used in (("a", 100, 99), ("a/b", 10, 2)):
        files[f"rdma/{cgroup}/rdma.max"] = f"rxe0 hca_handle=max hca_object={limit} "
        files[f"rdma/{cgroup}/rdma.current"] = f"rxe0 hca_handle=1 hca_object={used} "
    write_tree(tmp_path, files)
    (limit,) = cgroups.tightest_limits_over(cgroups.rdma_root(tmp_path), "/a/b/c")
    assert (limit.cgroup, limit.resource, limit.used, limit.limit) == ("/a", "hca_object", 99, 100)
    assert [cgroups.is_populated(tmp_path, each) for each in ("/a", "/a/c")] == [True, False]
    assert [cgroups.exists(tmp_path, each) for each in ("/a/b", "/a/*")] == [True, False]
