import contextlib
import gc
import os
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.daemon import Daemon  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--device", help="Run the kernel tests, and only those, on this RDMA device.")
    parser.addoption("--address", help="An IP address of that device's port.")
    parser.addoption("--two-guests", action="store_true", help="Allow the tests that start two guests.")
    parser.addoption("--in-guest", action="store_true", help="Allow tests that change links, cgroups and services.")


def pytest_ignore_collect(collection_path, config):
    if collection_path.parent.name != "tests":
        return None
    if collection_path.name in ("deploy", "stacks"):
        return True  # Their own targets in the Makefile get what they need, and name them.
    if collection_path.name == "two_hosts":
        return not config.getoption("two_guests") or None
    if collection_path.name in ("systemd", "cgroup_v1", "rdma_core"):
        return not config.getoption("in_guest") or None
    return (collection_path.name == "kernel") != bool(config.getoption("device")) or None


def pytest_configure():
    # A shell starts background commands with this ignored, and the tests' programs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all that the tests have imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("REQUIRE_ALL_TESTS") and not item.get_closest_marker("outside_data"):
        report.outcome, report.longrepr = "failed", f"skipped, but every test is required: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def no_stray_daemon(monkeypatch, tmp_path):
    """No test may reach a daemon that it did not start."""
    monkeypatch.setenv("RDMAD_SOCKET", str(tmp_path / "absent.sock"))


@pytest.fixture
def start_daemon(no_stray_daemon, monkeypatch):
    """Starts a daemon process, and points the library at it."""
    with contextlib.ExitStack() as stack:

        def start(config="", *flags, **options):
            daemon = stack.enter_context(Daemon(config, *flags, **options))
            monkeypatch.setenv("RDMAD_SOCKET", daemon.socket)
            return daemon

        yield start
