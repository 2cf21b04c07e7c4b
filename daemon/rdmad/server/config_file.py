"""Checks the config against this host, and reads the files that it names."""

import grp
import logging
import pwd
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rdmad.config.file import ConfigError, load_config, read_text
from rdmad.config.settings import Config
from rdmad.diagnosis.runner import require_known
from rdmad.runtime.locations import CONFIG_PATH

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    config: Config
    token: str | None
    tls: ssl.SSLContext | None


def _read_token(path: Path) -> str:
    try:
        token = read_text(path).strip()
    except ConfigError as error:
        raise ConfigError(f"http.token_file: {error}") from error
    if not token or not all("!" <= character <= "~" for character in token):
        raise ConfigError(f"http.token_file: {path} should hold one word of printable ASCII")
    return token


def _read_tls(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would ask the terminal for one.
        context.load_cert_chain(certificate, key, password=b"")
    except OSError as error:
        raise ConfigError(
            f"http.tls_certificate, http.tls_key: cannot use {certificate} and its key: {error}"
        ) from error
    return context


def _unknown_users(config: Config) -> list[str]:
    """Only worth a warning: a directory service that is down at boot must not keep the daemon from starting."""
    unknown = []
    for name in (quota.user for quota in config.quota if isinstance(quota.user, str) and not quota.user.isdecimal()):
        try:
            pwd.getpwnam(name)
        except (KeyError, ValueError):
            unknown.append(name)
    return unknown


def _mistakes(config: Config) -> Iterator[str]:
    """They fail a check, but a daemon that can run with them does."""
    try:
        if group := config.socket.group:
            grp.getgrnam(group)
    except (KeyError, ValueError):
        yield f"socket.group: there is no group {group!r}"
    try:
        require_known(config.doctor.ignore)
    except ValueError as error:
        yield f"doctor.ignore: {error}"
    if config.monitor_only and config.quota:
        yield "quota: monitor_only turns every quota off; take one or the other out"


def load(path: Path | None, *, strictly: bool = False) -> Settings:
    config = load_config(path)
    try:
        require_known(config.doctor.severity)
    except ValueError as error:
        raise ConfigError(f"{path or CONFIG_PATH}: doctor.severity: {error}") from error
    for mistake in _mistakes(config):
        if strictly:
            raise ConfigError(f"{path or CONFIG_PATH}: {mistake}")
        log.warning("%s", mistake)
    for name in _unknown_users(config):
        log.warning("quota.user: there is no user %r, so that quota limits nobody", name)
    http, folder = config.http, (path or CONFIG_PATH).parent
    if http.tls_key and not http.tls_certificate:
        raise ConfigError("http.tls_certificate: it is needed with http.tls_key")
    return Settings(
        config,
        _read_token(folder / http.token_file) if http.token_file else None,
        _read_tls(folder / http.tls_certificate, folder / http.tls_key if http.tls_key else None)
        if http.tls_certificate
        else None,
    )
