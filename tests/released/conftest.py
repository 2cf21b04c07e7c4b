"""The releases, installed from the repository's history. Each fixture gives a folder for PYTHONPATH."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import environment

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "4690b84", "0.2.0": "e7329cf"}


@pytest.fixture(scope="session")
def install_release(tmp_path_factory):
    """The release's source is beside what this gives, in `source`."""

    @functools.cache
    def install(version):
        archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASES[version]], capture_output=True)
        if archive.returncode:
            pytest.skip(f"it needs a clone whose history has commit {RELEASES[version]}")
        folder = tmp_path_factory.mktemp("released")
        source, installed = folder / "source", folder / "installed"
        source.mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", installed, source], check=True)
        command = [sys.executable, "-c", "import rdmad; print(rdmad.__file__)"]
        assert subprocess.check_output(command, env=environment(installed), text=True).startswith(str(installed))
        return installed

    return install


@pytest.fixture(scope="session")
def released(install_release):
    """The last release, whose programs, peers and names must still work."""
    return install_release(list(RELEASES)[-1])


@pytest.fixture(scope="session", params=RELEASES)
def any_release(request, install_release):
    """What was stored with any of them must still open."""
    return install_release(request.param)
