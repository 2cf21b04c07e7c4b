"""The releases that every later one must get along with, installed from the repository's history."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import environment

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "4690b84"}


@pytest.fixture(scope="session", params=RELEASES)
def released(request, tmp_path_factory):
    """A folder for PYTHONPATH. The release's source is beside it, in `source`."""
    commit = RELEASES[request.param]
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip(f"it needs a clone whose history has commit {commit}")
    folder = tmp_path_factory.mktemp("released")
    source, installed = folder / "source", folder / "installed"
    source.mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", installed, source], check=True)
    command = [sys.executable, "-c", "import rdmad; print(rdmad.__file__)"]
    assert subprocess.check_output(command, env=environment(installed), text=True).startswith(str(installed))
    return installed
