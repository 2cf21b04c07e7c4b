"""Raises a process's memlock limit to what a quota gives it. The daemon only names the process."""

import logging
import resource
from pathlib import Path

from rdmad.config.file import ConfigError, load_config
from rdmad.host import process
from rdmad.protocol.text import size_text

log = logging.getLogger(__name__)


def raise_limit(config_path: Path | None, pid: int) -> None:
    """Blocks. The config is read anew, so that it needs no reload."""
    try:
        config, facts = load_config(config_path), process.read_facts(pid)
        wanted_bytes = config.memlock_bytes_for(facts.identity, process.host_memory_bytes())
        before = resource.prlimit(pid, resource.RLIMIT_MEMLOCK)
        soft, hard = (each if each < 0 else max(each, wanted_bytes) for each in before)  # Negative is no limit.
        if (soft, hard) != before and facts.started and process.start_time(pid) == facts.started:
            resource.prlimit(pid, resource.RLIMIT_MEMLOCK, (soft, hard))
            log.info("raised the memlock limit of pid %d (%s) to %s", pid, facts.command, size_text(wanted_bytes))
    except (ConfigError, OSError, OverflowError) as error:
        log.warning("cannot raise the memlock limit of pid %d: %s", pid, error)
