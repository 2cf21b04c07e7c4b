"""What cannot be had from the guest's kernel. tests/systemd has the real program."""

import errno
import subprocess
import sys
from pathlib import Path

from rdmad.root import records
from tests.support.records import captured, changed, trace_of

REGISTRATION = captured(44)[2]
MAX_LINES_OF_ROOT = 4500


def test_the_layout_is_the_programs(tmp_path):
    sizes = {
        "__builtin_offsetof(struct record, levels)": records.RECORD.size,
        "sizeof(struct note)": records.NOTE.size,
        "CM_COMMAND": records.CM_COMMAND,
        "EXIT_COMMAND": records.EXIT_COMMAND,
        "sizeof(struct level)": records.LEVEL.size,
        "sizeof(struct full_pool)": records.FULL_POOL.size,
        "sizeof(struct repeat_key)": records.KEY.size,
        "sizeof(struct repeats)": records.REPEATS.size,
    }
    source = "".join(f'_Static_assert({name} == {size}, "{name}");' for name, size in sizes.items())
    header = Path(__file__).parents[2] / "native/trace/record.h"
    done = subprocess.run(["cc", "-fsyntax-only", "-include", header, "-xc", "-"], input=source.encode())
    assert done.returncode == 0


def test_each_hierarchy_is_vouched_for_as_far_as_root_has_named_it():
    levels = [(3, 2, 0, "job_1"), (3, 1, 0, "slurm"), (0, 3, 7, "job_9"), (0, 2, 7, "slurm"), (0, 1, 0, "a.service")]
    trace = trace_of(changed(REGISTRATION, levels))
    assert (trace.cgroup, trace.vouched_cgroups) == ("/a.service/slurm/job_9", ["/a.service/slurm", "/slurm/job_1"])


def test_the_capability_spares_a_process_only_in_the_first_user_namespace():
    def limit_bytes(depth):
        fields = {"soft_memlock_bytes": 4096, "capabilities": 1 << 14, "user_namespace_depth": depth}
        return trace_of(changed(REGISTRATION, **fields)).pinning.limit_bytes

    assert [limit_bytes(0), limit_bytes(1)] == [None, 4096]


def test_processes_past_a_users_share_are_only_counted():
    trace = records.Records(str).repeats_of(records.Key(1000, errno.ENOMEM, 0x8009, 0, 0), 900, 0)
    assert (trace.uid, trace.pid, trace.call, trace.count) == (1000, None, "ibv_reg_mr", 900)


def test_what_runs_as_root_can_be_read_in_one_sitting():
    script = "import sys, rdmad.root.main; print(*(m.__file__ for n, m in sys.modules.items() if n[:5] == 'rdmad'))"
    files = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert sum(Path(each).read_text().count("\n") for each in files) < MAX_LINES_OF_ROOT
