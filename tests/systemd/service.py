"""The installed service, driven through systemctl."""

import contextlib
import grp
import subprocess
from pathlib import Path

from tests.support.daemon import PATIENCE_SECONDS, Daemon

ROOT = Path(__file__).parents[2]
STAGE = ROOT / "build/guest"
PREFIX = Path("/opt/rdmad")
DROP_INS = Path("/etc/systemd/system/rdmad.service.d")
NOBODY = 65534


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE_SECONDS, **options)
    assert done.returncode == 0 or not check, done.stdout + done.stderr + journal()
    return done


def journal():
    return subprocess.check_output(["journalctl", "--unit=rdmad*", "--output=short-monotonic"], text=True)


def as_nobody(*groups):
    return {"user": NOBODY, "group": NOBODY, "extra_groups": [grp.getgrnam(name).gr_gid for name in groups], "cwd": "/"}


class Service(Daemon):
    """It has the clients of a `Daemon`, but systemd owns the process."""

    def __init__(self):
        self.socket = "/run/rdmad/rdmad.sock"
        self.address = "127.0.0.1:9474"
        self.config_path = Path("/etc/rdmad/rdmad.toml")
        self.token = None
        self._clients = contextlib.ExitStack()

    @property
    def log(self):
        return journal()

    def unit_property(self, name, unit="rdmad.service"):
        return run("systemctl", "show", "--value", f"--property={name}", unit).stdout.strip()

    def add_drop_in(self, name, text):
        DROP_INS.mkdir(exist_ok=True)
        (DROP_INS / name).write_text(text)

    @contextlib.contextmanager
    def restarted_with(self, name):
        """Runs with this shipped drop-in and no other, so that none leans on another's privileges."""
        self.add_drop_in(name, (PREFIX / "share/rdmad/systemd/drop-ins" / name).read_text())
        try:
            run("systemctl", "daemon-reload")
            run("systemctl", "restart", "rdmad.service")
            yield
        finally:
            (DROP_INS / name).unlink()
