"""The shipped units under a real systemd. tools/test-kernel stages an install, and these tests put it in place."""

import pytest

from tests.support.daemon import eventually
from tests.systemd.service import PREFIX, ROOT, STAGE, Service, run

# The watchdog is quicker than the shipped one, and the start has room for emulation.
TEST_DROP_IN = "[Service]\nWatchdogSec=8\nTimeoutStartSec=200\n"


@pytest.fixture(scope="session")
def installed(pytestconfig):
    if not pytestconfig.getoption("in_guest"):
        pytest.skip("it installs a service, so it runs only in the guest: tools/test-kernel tests/systemd")
    service = Service()
    if not PREFIX.exists():
        run("tar", "--extract", "--no-same-owner", "--directory=/", "--file", STAGE / "install.tar")
        service.add_drop_in("test.conf", TEST_DROP_IN)
        run("env", f"PREFIX={PREFIX}", ROOT / "tools/install", "--activate")
    return service


@pytest.fixture
def service(installed, no_stray_daemon, monkeypatch):
    monkeypatch.delenv("RDMAD_SOCKET")
    yield installed
    # pytest shows this only after a failure.
    print(installed.log)
    eventually(installed.is_empty)
