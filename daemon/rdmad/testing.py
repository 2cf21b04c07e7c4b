"""A private daemon with simulated devices, for a program's own tests."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self
from urllib.parse import quote

from rdmad.protocol.errors import Error

__all__ = ["SimulatedDaemon", "simulated_daemon"]

_START_SECONDS = 120
_ANSWER_SECONDS = 60
_POLL_SECONDS = 0.02


class SimulatedDaemon:
    """Made by `simulated_daemon`. While it is entered, RDMAD_SOCKET points at it, for child processes too."""

    socket: str
    url: str
    pid: int

    def __init__(self, config: str) -> None:
        self._config = config

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rdmad-")))
            self.socket = str(folder / "rdmad.sock")
            config, log = folder / "rdmad.toml", folder / "log"
            config.write_text(self._config, encoding="utf-8")
            flags = ["--simulate", "--config", str(config), "--socket", self.socket, "--listen", "127.0.0.1:0"]
            with log.open("w") as output:
                process = stack.enter_context(
                    subprocess.Popen([sys.executable, "-m", "rdmad.server", *flags], stdout=output, stderr=output)
                )
            stack.callback(process.kill)
            self.pid = process.pid
            give_up_at = time.monotonic() + _START_SECONDS
            while not (ready := re.search(r"is ready on .* (http://\S+);", log.read_text())):
                if process.poll() is not None or time.monotonic() > give_up_at:
                    raise Error(f"the simulated daemon did not start: {log.read_text().strip()}")
                time.sleep(_POLL_SECONDS)
            self.url = ready[1]
            stack.callback(_set_socket, os.environ.get("RDMAD_SOCKET"))
            _set_socket(self.socket)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *details: object) -> None:
        self._stack.close()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *details: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def fault(self, device: str, kind: str, **fields: object) -> None:
        """Injects a fault, as in `fault("sim0", "fail_create", errno="ENOMEM", count=2)`. It blocks till done."""
        client = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=_ANSWER_SECONDS)
        with contextlib.closing(client):
            body = json.dumps({"kind": kind, **fields})
            client.request(
                "POST", f"/v1/sim/devices/{quote(device, safe='')}/faults", body, {"Content-Type": "application/json"}
            )
            response = client.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise Error(json.load(response)["detail"])


def _set_socket(path: str | None) -> None:
    if path is None:
        os.environ.pop("RDMAD_SOCKET", None)
    else:
        os.environ["RDMAD_SOCKET"] = path


def simulated_daemon(config: str = "") -> SimulatedDaemon:
    """For `with` or `async with`. `config` is the text of a config file."""
    return SimulatedDaemon(config)
