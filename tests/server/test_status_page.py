"""The status page, in a real Chromium."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from tests.support.daemon import PATIENCE_SECONDS, device, eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *["--no-sandbox"] * (os.geteuid() == 0),
]
MARKUP = ["<script>", "<img src=x onerror=\"document.title='taken'\">"]

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on PATH")


class Browser:
    """As much of WebDriver as these tests need."""

    def __init__(self, port):
        self._port = port
        self._prefix = "/session"
        options = {"goog:chromeOptions": {"binary": CHROMIUM, "args": FLAGS}, "goog:loggingPrefs": {"browser": "ALL"}}
        self._prefix += "/" + self.call("", capabilities={"alwaysMatch": options})["sessionId"]

    def call(self, path, method="POST", /, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE_SECONDS)) as line:
            line.request(method, self._prefix + path, json.dumps(body) if method == "POST" else None)
            response = line.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    def close(self):
        self.call("", "DELETE")

    def evaluate(self, expression, *arguments):
        return self.call("/execute/sync", script=f"return {expression}", args=arguments)

    def emulate(self, width=1280, height=900, scheme="light"):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.call("/goog/cdp/execute", cmd="Emulation.setEmulatedMedia", params=media)

    def text(self, selector):
        """What a reader sees there, or nothing if it is hidden."""
        visible = "[...document.querySelectorAll(arguments[0])].filter(each => each.checkVisibility())"
        return " ".join(" ".join(self.evaluate(f"{visible}.map(each => each.innerText)", selector)).split())

    def complaints(self):
        return [entry["message"] for entry in self.call("/se/log", type="browser")]

    def visit(self, daemon):
        self.call("/url", url="about:blank")
        self.complaints()
        self.emulate()
        self.call("/url", url=f"http://{daemon.address}/")
        eventually(lambda: self.text("#pulse") == "live", 30)


@contextlib.contextmanager
def start_browser(folder):
    log = folder / "log"
    with log.open("w") as output, subprocess.Popen([DRIVER, "--port=0"], stdout=output, stderr=output) as driver:
        try:
            port = eventually(lambda: re.search(r"started successfully on port (\d+)", log.read_text()))[1]
            with contextlib.closing(Browser(int(port))) as browser:
                yield browser
        finally:
            driver.terminate()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser
        browser.call("/url", url="about:blank")


def appear_everywhere(daemon, holder):
    daemon.open(holder=holder)
    daemon.open(holder=holder, device="absent")
    daemon.post("/v1/mad/subscriptions", device="sim0", mgmt_class=9, max_messages=100, holder=holder)


def test_it_follows_the_daemon(start_daemon, browser):
    daemon = start_daemon(device(max_qp=10))
    browser.visit(daemon)
    assert browser.text("#simulated") == "SIMULATED"
    assert "Port 1 active" in browser.text("#devices")
    assert browser.text("#holders") == "Nobody holds anything."

    daemon.open(holder="trainer")
    daemon.fault("sim0", "fail_create", count=3)
    daemon.open(holder="latecomer")
    daemon.post("/v1/mad/subscriptions", device="sim0", mgmt_class=9, max_messages=100)
    daemon.fault("sim0", "mad_flood", mgmt_class=9, count=1000, source_lid=7)
    eventually(lambda: re.search(r"100 of 100 100 900 . LID 7", browser.text("#mads")), 30)
    eventually(lambda: "no_memory" in browser.text("#fallbacks tbody"), 30)
    assert re.search(r"latecomer .* ago no_memory sim0 16/48 on sim0: create_qp failed", browser.text("#fallbacks"))
    assert "trainer" in browser.text("#holders")
    assert "QPs 9 free of 10" in browser.text("#devices")
    assert browser.evaluate("document.querySelector('#totals .line').getBBox().height") > 0

    daemon.fault("sim0", "port_down")
    eventually(lambda: "Port 1 down" in browser.text("#devices"), 30)
    assert not browser.complaints()
    fetched = browser.evaluate("performance.getEntriesByType('resource').map(each => each.name)")
    assert all(url.startswith(f"http://{daemon.address}/") for url in fetched)


def test_other_peoples_text_stays_text(start_daemon, browser):
    daemon = start_daemon()
    for holder in [*MARKUP, "right\u202eleft"]:
        appear_everywhere(daemon, holder)
    browser.visit(daemon)
    for section in ("#holders", "#fallbacks", "#mads"):
        assert all(name in browser.text(section) for name in MARKUP)
        assert "\u202e" not in browser.text(section)
    assert browser.evaluate("document.querySelectorAll('main script, main img').length") == 0
    assert not browser.complaints()


def test_it_shows_quotas_and_the_peaks_of_a_holder_that_exited(start_daemon, browser):
    daemon = start_daemon('[[quota]]\nholder = "trainer"\nconnections = 4')
    daemon.open(holder="trainer")
    daemon.ctl("sim", "storm", "--connections", 7)
    browser.visit(daemon)
    assert "holder trainer 1 of 4" in browser.text("#quotas")
    eventually(lambda: re.search(r"rdmactl pid:.* 7 .* ago", browser.text("#exited")), 30)


def test_holders_beyond_the_largest_can_be_found(start_daemon, browser):
    daemon = start_daemon()
    daemon.open(holder="needle", send_wr=16, recv_wr=48)
    for number in range(25):
        daemon.open(holder=f"hay{number}")
    browser.visit(daemon)
    assert "The 25 largest of 26." in browser.text("#holders") and "needle" not in browser.text("#holders")
    (field,) = browser.call("/element", using="css selector", value="#filter").values()
    browser.call(f"/element/{field}/value", text="NEED")
    assert browser.text("#holders .name") == "needle"


def test_it_says_when_the_daemon_stops_answering(start_daemon, browser):
    daemon = start_daemon()
    browser.visit(daemon)
    assert not browser.text("#notice")
    daemon.process.send_signal(signal.SIGSTOP)
    eventually(lambda: "not answering: no reply" in browser.text("#notice"), 30)
    daemon.process.send_signal(signal.SIGCONT)
    eventually(lambda: not browser.text("#notice") and browser.text("#pulse") == "live", 30)
    daemon.kill()
    eventually(lambda: "cannot be reached" in browser.text("#notice"), 30)
    assert "sim0" in browser.text("#devices")


def test_an_empty_host_is_not_called_simulated(start_daemon, browser, tmp_path):
    browser.visit(start_daemon("monitor_only = true", "--sysfs", tmp_path, simulate=False))
    assert browser.text("header .badge") == "monitor only"
    assert browser.text("#devices") == "This host has no RDMA device."
    assert not browser.complaints()


def test_it_fits_a_phone_and_has_a_dark_theme(start_daemon, browser):
    daemon = start_daemon()
    appear_everywhere(daemon, "W" * 128)
    browser.visit(daemon)
    background = "getComputedStyle(document.body).backgroundColor"
    light = browser.evaluate(background)
    browser.emulate(width=360, scheme="dark")
    assert browser.evaluate(background) != light
    boxes = "[...document.querySelectorAll('html, .card')]"
    assert browser.evaluate(f"{boxes}.every(each => each.scrollWidth <= each.clientWidth)")
