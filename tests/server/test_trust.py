import grp
import http.client
import os
import re
import shutil
import signal
import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.daemon import BIN, Daemon, Varlink, eventually

NOBODY = 65534


@pytest.fixture(scope="module")
def daemon():
    with Daemon('http.allowed_hosts = ["Node7.example"]\nhttp.metrics_listen = "127.0.0.1:0"') as daemon:
        yield daemon


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:9474"},
        {"Host": "localhost.rebound.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
    ],
    ids=str,
)
def test_another_sites_page_can_neither_read_nor_change(daemon, headers):
    for method, path in (("GET", "/v1/holders"), ("GET", "/metrics"), ("POST", "/v1/connections")):
        assert daemon.request(method, path, headers=headers).status == 403
    assert daemon.is_empty()


def test_our_own_page_and_names_are_served(daemon):
    own_page = {"Origin": f"http://{daemon.address}", "Sec-Fetch-Site": "same-origin"}
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    for headers in (own_page, link, {"Host": "node7.example:9474"}, {"Host": "[::1]:9474"}):
        assert daemon.request("GET", "/", headers=headers).status == 200


def test_the_metrics_address_takes_any_name_from_a_scraper_but_not_from_a_browser(daemon):
    address = re.search(r"metrics are also on http://(\S+)/metrics", daemon.log)[1]
    for more, status in (({}, 200), ({"Accept-Language": "en"}, 403)):
        with closing(http.client.HTTPConnection(address)) as client:
            client.request("GET", "/metrics", headers={"Host": "gpu17.cluster.example", **more})
            assert client.getresponse().status == status


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root, to act as another user")
@pytest.mark.parametrize("in_group", [True, False])
def test_grants_are_for_the_sockets_group_and_a_user_touches_only_their_own(start_daemon, in_group):
    daemon = start_daemon(f'socket.group = "{grp.getgrgid(NOBODY if in_group else 0).gr_name}"')
    daemon.folder.chmod(0o755)
    roots = daemon.varlink().call("Open", will_confirm=True)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            line = Varlink(daemon.socket)
            replies = [line.ask(method, id=roots["id"]) for method in ("Close", "Confirm")]
            replies += [line.ask("FetchSlab", id=roots["extents"][0]["slab"]), line.ask("OpenMadQueue", mgmt_class=9)]
            replies += [line.ask("InjectFault", name="sim0", kind="remove"), line.ask("Open")]
            os.write(writing, " ".join(each.get("error", "ok").rpartition(".")[2] for each in replies).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with os.fdopen(reading) as answers:
        assert answers.read() == (
            "Forbidden Forbidden NotFound Forbidden Forbidden ok" if in_group else " ".join(["Forbidden"] * 6)
        )
    assert daemon.show(roots) == roots


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_tls_with_a_certificate_that_a_reload_replaces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=rdmad -keyout key -out cert"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), check=True, capture_output=True)
    Path("rdmad.toml").write_text('[http]\ntls_certificate = "cert"\ntls_key = "key"')
    command = [BIN / "rdmad", "--simulate", "--config", "rdmad.toml", "--socket", "s", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"https://(\S+);", process.stderr.readline())[1]

            def health():
                context = ssl.create_default_context(cafile="cert")
                with closing(http.client.HTTPSConnection(address, context=context)) as client:
                    client.request("GET", "/healthz")
                    return client.getresponse().status

            assert health() == 200
            subprocess.run(make.split(), check=True, capture_output=True)
            with pytest.raises(ssl.SSLCertVerificationError):
                health()
            process.send_signal(signal.SIGHUP)
            eventually(lambda: "reloaded" in process.stderr.readline())
            assert health() == 200
        finally:
            process.kill()
