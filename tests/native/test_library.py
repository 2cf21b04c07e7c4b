"""The preload library where there is no device. test_standin.py and tests/kernel have it at work."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from click.testing import CliRunner

from rdmad.cli import launch, run
from tests.support.daemon import BIN, environment

ROOT = Path(__file__).parents[2]
PRELOAD = ROOT / "native/preload"

pytestmark = pytest.mark.skipif(not launch.LIBRARY.exists(), reason="it needs a C compiler and the rdma-core headers")


def ctl_run(*arguments, **options):
    return subprocess.run([BIN / "rdmactl", "run", *arguments], capture_output=True, text=True, **options)


def test_it_exports_only_what_it_replaces_and_needs_only_libc():
    said = subprocess.check_output(["nm", "--dynamic", "--defined-only", launch.LIBRARY], text=True)
    exported = set(re.findall(r" [^A] (\S+)", said))
    header = (ROOT / "native/preload/observe/real.h").read_text().partition("#define ALL_CALLS")[0]
    replaced = re.findall(r'EACH\((\w+), "(.*)"\)', header)
    assert exported == {f"{name}@@{version}" for name, version in replaced} | {"dlvsym"}
    needed = re.findall(r"NEEDED +(lib\w+)", subprocess.check_output(["objdump", "-p", launch.LIBRARY], text=True))
    assert set(needed) <= {"libc", "libdl", "libpthread"}


def test_a_process_that_opens_no_device_is_as_it_would_be():
    # The shell reads its own status, since it blocks every signal for a moment as it starts a program.
    script = (
        "while read -r line; do case $line in SigIgn*|SigBlk*|Threads*) echo $line; esac; done </proc/$$/status; "
        "ls /proc/$$/fd; grep -c ibverbs /proc/$$/maps; "
        'env | grep -v ^LD_PRELOAD= | sort; echo "$0|$1"; exit 7'
    )
    command, given = ["sh", "-c", script, "--quiet", "a b"], {"PATH": os.environ["PATH"], "RDMAD_SOCKET": "/absent"}
    alone, under = subprocess.run(command, capture_output=True, text=True, env=given), ctl_run(*command, env=given)
    assert (under.returncode, under.stdout, under.stderr) == (7, alone.stdout, "")


def test_a_script_needs_no_first_line(tmp_path):
    (script := tmp_path / "script").write_text('echo "$1"')
    script.chmod(0o755)
    assert ctl_run(script, "a b").stdout == "a b\n"


def test_the_soft_memlock_limit_is_raised_to_the_hard_one():
    command = ["prlimit", "--memlock=4096:65536", BIN / "rdmactl", "run", "sh", "-c", "ulimit -l"]
    assert subprocess.check_output(command) == b"64\n"


def test_print_env_keeps_other_libraries_and_names_ours_once():
    given = environment(LD_PRELOAD=f"{launch.LIBRARY} libm.so.6", RDMAD_SOCKET="here.sock")
    assert ctl_run(
        "--print-env", "--quiet", "--inline", "900", "--max-depth", "16", env=given, cwd="/"
    ).stdout.split() == [
        f"LD_PRELOAD=libm.so.6:{launch.LIBRARY}",
        "RDMAD_SOCKET=/here.sock",
        "RDMAD_RUN_QUIET=1",
        "RDMAD_RUN_INLINE=900",
        "RDMAD_RUN_MAX_DEPTH=16",
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["absent\x1b"], 127, r"no command absent\x1b"),
        (["/etc/passwd"], 126, "Permission denied"),
        ([], 2, "either a command or --print-env"),
        (["--max-depth", "0", "true"], 2, "--max-depth"),
    ],
)
def test_what_cannot_run_is_named(arguments, status, words):
    done = ctl_run(*arguments)
    assert (done.returncode, words in done.stderr) == (status, True)


def test_a_path_that_ld_preload_would_split_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "LIBRARY", Path(shutil.copy(launch.LIBRARY, tmp_path / "a b.so")))
    done = CliRunner().invoke(run.run, ["--print-env"])
    assert (done.exit_code, "no space or colon" in done.stderr) == (125, True)


def test_no_reply_harms_the_parser(tmp_path):
    if not shutil.which("clang"):
        pytest.skip("it needs clang with libFuzzer")
    subprocess.run(["make", "--silent", "-C", ROOT, "build/fuzz"], check=True)
    limits = dict.fromkeys(("max_send_wr", "max_recv_wr", "max_inline", "max_sge", "min_send_wr", "min_recv_wr"), 9)
    reply = (
        limits
        | {"may_cut": True, "probed": True, "ignores_inline": True, "prices": [1, 2]}
        | {"line": 'a "b"\n\\', "limited": True, "spare_qps": 1, "spare_bytes": 2}
    )
    (tmp_path / "seed").write_text(json.dumps({"parameters": reply}))
    done = subprocess.run(
        [ROOT / "build/fuzz", "-seed=1", "-runs=100000", "."], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Done 100000 runs" in done.stderr, done.stderr[-3000:]


@pytest.mark.parametrize(("trap", "ignored"), [("trap '' PIPE;", True), ("", False)])
def test_sigpipe_stays_as_the_calling_shell_has_it(trap, ignored):
    said = subprocess.check_output(["sh", "-c", f"{trap} {BIN}/rdmactl run grep SigIgn /proc/self/status; true"])
    assert bool(int(said.split()[1], 16) & 1 << signal.SIGPIPE - 1) == ignored


def test_a_build_whose_dlvsym_has_no_tail_call_is_refused(tmp_path):
    command = [sys.executable, PRELOAD / "compiler.py", tmp_path / "made.so", "-O0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "tail call" in done.stderr, list(tmp_path.iterdir())) == (1, True, [])


def test_its_defaults_are_those_of_the_profiles_and_the_config():
    written = subprocess.check_output([sys.executable, PRELOAD / "write_defaults.py"], text=True)
    assert (PRELOAD / "elastic/defaults.h").read_text() == written


def test_its_files_depend_on_each_other_in_one_direction_and_observing_on_no_elastic_one():
    uses = defaultdict(set)
    for path in PRELOAD.glob("*/*.[ch]"):
        names = re.findall(r'#include "(.*)\.h"', path.read_text())
        own = f"{path.parent.name}/{path.stem}"
        uses[own] |= {name if "/" in name else f"{path.parent.name}/{name}" for name in names} - {own}
    assert "elastic/queue" in TopologicalSorter(uses).static_order()
    assert not [name for user in uses if user.startswith("observe/") for name in uses[user] if "elastic/" in name]
