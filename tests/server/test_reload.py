import signal
import socket

import pytest

from tests.support.daemon import device, eventually


def reload(daemon, config):
    before = daemon.metric("rdmad_config_reloads_total")
    daemon.config_path.write_text(config)
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.metric("rdmad_config_reloads_total") > before)


def test_a_lowered_budget_takes_nothing_and_a_bad_file_changes_nothing(start_daemon):
    daemon = start_daemon(device())
    held = [daemon.open() for _ in range(6)]
    reload(daemon, 'pool.limit = "2MiB"\n[[quota]]\nholder = "http"\nconnections = 9\n' + device())
    assert [daemon.show(each) for each in held] == held
    assert daemon.open()["reason"] == "pool_budget"
    assert daemon.get("/v1/status")["quotas"][0]["connections"] == 6
    reload(daemon, 'pool.limit = "1GiB"\nhttp.token_file = "absent"\n' + device())
    assert daemon.metric("rdmad_config_reloads_total", result="failure") == 1
    assert (daemon.open()["reason"], "http.token_file" in daemon.log) == ("pool_budget", True)


def test_a_reload_changes_the_token_and_says_what_needs_a_restart(start_daemon):
    daemon = start_daemon(token="old")
    (daemon.folder / "token").write_text("new")
    reload(daemon, 'http.token_file = "token"\nhttp.metrics_listen = "127.0.0.1:0"')
    assert daemon.request("POST", "/v1/connections").status == 401
    daemon.token = "new"
    assert daemon.open()
    assert "http.metrics_listen has changed" in daemon.log


@pytest.fixture
def manager(monkeypatch, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        manager.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + manager.getsockname()[1:].decode())
        yield lambda: manager.recv(4096).decode()


def test_the_service_manager_hears_of_each_step_in_order(manager, start_daemon):
    daemon = start_daemon()
    assert manager().startswith("READY=1")
    reload(daemon, "nonsense")
    assert manager().startswith("RELOADING=1\nMONOTONIC_USEC=")
    assert manager().startswith("READY=1\nSTATUS=The last reload failed")
    daemon.process.terminate()
    assert (manager(), daemon.process.wait()) == ("STOPPING=1", 0)
