"""Programs under the preload library. They get what `rdmactl run` gives, as Python is slow to start in the guest."""

import contextlib
import os
import subprocess
from pathlib import Path

from click.testing import CliRunner

from rdmad.cli.run import run
from tests.support.daemon import PATIENCE_SECONDS

BUILT = Path(__file__).parents[2] / "build/guest"
UNMODIFIED = BUILT / "unmodified"


def under_run(*flags, **more):
    lines = CliRunner().invoke(run, ["--print-env", *map(str, flags)], catch_exceptions=False).stdout.splitlines()
    assert lines
    return os.environ | dict(line.split("=", 1) for line in lines) | more


def preloaded(*flags):
    """As arguments of `env`."""
    return [f"{name}={value}" for name, value in under_run(*flags).items() - os.environ.items()]


def finish(*command, env=None, **options):
    words = list(map(str, command))
    return subprocess.run(
        words, env=env, input="", capture_output=True, text=True, timeout=4 * PATIENCE_SECONDS, **options
    )


def succeed(*command, **options):
    done = finish(*command, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    return done


class Program(subprocess.Popen):
    def say(self, line=""):
        """Gives its answer, which is empty if it has died."""
        self.stdin.write(f"{line}\n")
        return self.stdout.readline().strip()


@contextlib.contextmanager
def running(*command, env=None):
    with Program(list(map(str, command)), env=env, stdin=-1, stdout=-1, stderr=-1, text=True, bufsize=1) as program:
        try:
            yield program
        finally:
            program.kill()
