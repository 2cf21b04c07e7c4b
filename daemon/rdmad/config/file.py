"""Reads the config file."""

import tomllib
from pathlib import Path

from pydantic import ValidationError

from rdmad.config.settings import Config
from rdmad.protocol.base import explain
from rdmad.runtime.locations import CONFIG_PATH

MAX_FILE_BYTES = 1 << 20


class ConfigError(Exception):
    """The message names the file, and the key or the line."""


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: it is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: it is longer than {MAX_FILE_BYTES} bytes")
    return text


def load_config(path: Path | None) -> Config:
    if path is None and not CONFIG_PATH.exists():
        return Config()
    path = path or CONFIG_PATH
    try:
        return Config.model_validate(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: it is not valid TOML: {error}") from error
    except ValidationError as error:
        raise ConfigError(f"{path}: {explain(error)}") from error
