import pytest

from rdmad.host.rdma_max import RdmaMax
from tests.support.sysfs import write_tree

UNLIMITED = "rxe0 hca_handle=max hca_object=max "
WANTED = {"/a.slice": {"hca_object": 10}}


def test_limits_are_written_again_when_they_are_lost_and_only_where_named(tmp_path):
    limits = RdmaMax(None, tmp_path)
    limits.apply(WANTED, ["rxe0"])
    assert not list(tmp_path.iterdir())
    for _ in range(2):
        write_tree(tmp_path, {"a.slice/rdma.max": UNLIMITED, "b.slice/rdma.max": UNLIMITED})
        limits.apply(WANTED, ["rxe0"])
        found = [(tmp_path / name / "rdma.max").read_text() for name in ("a.slice", "b.slice")]
        assert found == ["rxe0 hca_object=10", UNLIMITED + "\n"]


@pytest.mark.parametrize(("meanwhile", "after"), [(10, "max"), (77, 77)], ids=["ours", "changed by hand"])
def test_a_limit_whose_quota_went_while_nobody_ran_is_lifted_if_it_is_still_ours(tmp_path, meanwhile, after):
    write_tree(tmp_path, {"a.slice/rdma.max": UNLIMITED})
    RdmaMax(tmp_path / "state", tmp_path).apply(WANTED, ["rxe0"])
    (file := tmp_path / "a.slice/rdma.max").write_text(f"rxe0 hca_object={meanwhile}")
    RdmaMax(tmp_path / "state", tmp_path).apply({}, ["rxe0"])
    assert file.read_text() == f"rxe0 hca_object={after}"
