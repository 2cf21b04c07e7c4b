"""Enforces the quotas' hca_handle and hca_object, by a config of its own that is read again at the daemon's reload."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from rdmad.config.file import ConfigError, load_config
from rdmad.config.settings import Config
from rdmad.host import sysfs
from rdmad.host.rdma_max import CHECK_EVERY_SECONDS, RdmaMax

log = logging.getLogger(__name__)


class CgroupLimits:
    def __init__(self, config: Config, config_path: Path | None, state_dir: Path) -> None:
        self.reload_is_due = asyncio.Event()
        self._config, self._config_path = config, config_path
        self._rdma_max = RdmaMax(state_dir)

    def _apply(self, *, reloads: bool) -> None:
        try:
            self._config = load_config(self._config_path) if reloads else self._config
        except ConfigError as error:
            log.error("the config was not reloaded, and the old cgroup limits stay: %s", error)
        with contextlib.suppress(OSError):  # The devices cannot be listed just now.
            devices = sysfs.device_names(sysfs.LIVE_ROOT, self._config.devices.is_wanted)
            self._rdma_max.apply(self._config.kernel_limits(), devices)

    async def run(self, report_errors: Callable[[dict[str, str]], None]) -> None:
        while True:
            reloads = self.reload_is_due.is_set()
            self.reload_is_due.clear()
            await asyncio.to_thread(self._apply, reloads=reloads)
            report_errors(self._rdma_max.errors)
            has_work = self._rdma_max.has_work or self._config.kernel_limits()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.reload_is_due.wait(), CHECK_EVERY_SECONDS if has_work else None)
