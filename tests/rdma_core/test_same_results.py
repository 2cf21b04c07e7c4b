"""rdma-core's own tests give the same results under `rdmactl run`."""

import gzip
import os
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.support import links
from tests.support.daemon import eventually
from tests.support.unmodified import finish, under_run

SOURCE = Path("/usr/share/doc/rdma-core/tests")
RACY = "tests.test_cq.CQTest.test_resize_cq"
EXPECTS_A_REFUSED_CQ = "tests.test_cq.CQAPITest.test_create_cq_bad_flow"


def results(folder, env):
    command = ["/usr/bin/python3", "tests/run_tests.py", "--dev", "rxe0", "--gid", 1, "-v"]
    said = finish(*command, cwd=folder, env=(env or os.environ) | {"PYTHONPATH": str(folder)}).stderr
    pattern = r"^test\w+ \((\S+)\).*?(?:\.\.\. |^)(ok|FAIL|ERROR|skipped)\b"
    return dict(re.findall(pattern, said.partition("=" * 70)[0], re.MULTILINE | re.DOTALL)), said


def test_the_results_are_the_same(start_daemon, tmp_path):
    if not SOURCE.exists():
        pytest.skip("it needs the tests that come with Debian's rdma-core")
    (tmp_path / "tests").mkdir()
    for path in SOURCE.iterdir():
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (tmp_path / "tests" / path.name.removesuffix(".gz")).write_bytes(data)
    daemon = start_daemon(simulate=False)
    eventually(lambda: links.usable(daemon, "rxe0"))
    alone, _ = results(tmp_path, None)
    under, said = results(tmp_path, under_run("--max-depth", 16))
    print(said, Counter(alone.values()))
    assert [*alone.values()].count("ok") >= 80 and "is elastic" in said
    # It posts UD sends and at once expects their completions in the CQ, which is a race on Soft-RoCE.
    del alone[RACY], under[RACY]
    # A CQ that is too large is cut to fit, on purpose.
    assert (alone.pop(EXPECTS_A_REFUSED_CQ), under.pop(EXPECTS_A_REFUSED_CQ)) == ("ok", "FAIL")
    assert "which is as many as fit" in said and under == alone
