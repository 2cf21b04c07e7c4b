"""A real Chromium."""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.daemon import PATIENCE_SECONDS, eventually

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

needs_browser = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on PATH")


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

    def sees(self, selector, pattern):
        try:
            return eventually(lambda: re.search(pattern, self.text(selector)))
        except AssertionError:
            raise AssertionError(f"{selector} never had {pattern!r}, and has {self.text(selector)!r}") from None

    def _element(self, selector):
        (found,) = self.call("/element", using="css selector", value=selector).values()
        return f"/element/{found}"

    def click(self, selector):
        self.call(f"{self._element(selector)}/click")

    def filter(self, text):
        field = self._element("#filter")
        self.call(f"{field}/clear")
        self.call(f"{field}/value", text=text)

    def box(self, selector):
        return self.evaluate("document.querySelector(arguments[0]).getBoundingClientRect()", selector)

    def colour_of_verdict(self):
        return self.evaluate("getComputedStyle(document.querySelector('#verdict')).backgroundColor")

    def complaints(self):
        return [entry["message"] for entry in self.call("/se/log", type="browser")]

    def visit(self, daemon, address=""):
        self.call("/url", url="about:blank")
        self.complaints()
        self.emulate()
        self.call("/url", url=f"http://{daemon.address}/{address}")
        eventually(lambda: self.text("#pulse") == "live" and "Waiting" not in self.text("#holders"))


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
