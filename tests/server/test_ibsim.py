"""Real libibumad against a simulated InfiniBand fabric with a real subnet manager."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import eventually

FABRIC = """\
Switch 8 "the core switch"
[1] "manager"[1]
[2] "node"[1]

Hca 1 "manager"
[1] "the core switch"[1]

Hca 1 "node"
[1] "the core switch"[2]
"""
PRELOAD = next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"), None)
OPENSM = shutil.which("opensm", path=f"{os.environ['PATH']}:/usr/sbin")

pytestmark = pytest.mark.skipif(not (PRELOAD and OPENSM), reason="needs Debian's ibsim-utils and opensm")


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield
        finally:
            process.kill()


def test_a_switch_describes_itself_and_an_absent_lid_times_out(start_daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ibsim's clients leave folders where they run.
    monkeypatch.setenv("IBSIM_SOCKNAME", f"rdmad-test-{os.getpid()}")
    Path("fabric").write_text(FABRIC)
    manager = os.environ | {"LD_PRELOAD": str(PRELOAD), "SIM_HOST": "manager", "OSM_CACHE_DIR": ".", "OSM_TMP_DIR": "."}
    with running(["stdbuf", "-o0", "ibsim", "-s", "fabric"], Path("ibsim.log"), stdin=subprocess.PIPE):
        eventually(lambda: "simulator ready" in Path("ibsim.log").read_text().lower())
        with running([OPENSM, "-f", "sm.log", "-d", "2"], Path("opensm.log"), env=manager):
            eventually(lambda: Path("sm.log").exists() and "SUBNET UP" in Path("sm.log").read_text())
            with monkeypatch.context() as only_the_daemon:
                only_the_daemon.setenv("LD_PRELOAD", str(PRELOAD))
                only_the_daemon.setenv("SIM_HOST", "node")
                daemon = start_daemon(simulate=False, prefix=["env"])  # Only an exec loads the library.
            found = {
                json.loads(daemon.ctl("mad", "query", lid, "--device", "ibsim0", "--json").stdout)["description"]
                for lid in (1, 2, 3)
            }
            assert found == {"the core switch", "manager", "node"}
            absent = daemon.ctl("mad", "query", 999, "--device", "ibsim0", "--timeout-ms", 200, check=False)
            assert (absent.returncode, "timed out" in absent.stderr) == (1, True)
