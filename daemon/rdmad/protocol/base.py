"""Base classes and field types of all models."""

import errno
from typing import Annotated, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidationError, WithJsonSchema
from pydantic.functional_validators import PlainValidator

MAX_PAGE_ITEMS = 1000
MAX_FAULTS_NAMED = 5

_PLAIN_WORDS = {"extra_forbidden": "unknown field"} | dict.fromkeys(
    ("model_type", "dataclass_type"), "should be a table of keys and values"
)


class Input(BaseModel):
    """What a caller sends. A misspelt field is an error, never silently a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Output(BaseModel):
    """What the daemon answers. Readers pass over fields that a later release adds."""

    model_config = ConfigDict(
        extra="ignore", frozen=True, defer_build=True, json_schema_serialization_defaults_required=True
    )


class Empty(Output):
    pass


class NoParameters(Input):
    pass


Flag = Annotated[bool, Field(strict=True)]
Id = Annotated[str, Field(min_length=1, max_length=128)]

_ERRNO_BY_NAME = {name: number for name, number in vars(errno).items() if name.startswith("E")}


def _parse_errno(value: object) -> int:
    if isinstance(value, str) and value in _ERRNO_BY_NAME:
        return int(_ERRNO_BY_NAME[value])
    if type(value) is int and value in errno.errorcode:
        return value
    raise ValueError('should be the name of an errno, such as "ENOMEM"')


def errno_name(number: int) -> str:
    return errno.errorcode.get(number, f"errno {number}")


Errno = Annotated[
    int,
    PlainValidator(_parse_errno),
    PlainSerializer(errno_name),
    WithJsonSchema({"type": "string", "enum": sorted(_ERRNO_BY_NAME)}),
]


class ById(Input):
    id: Id


class ByName(Input):
    name: Id


class PageQuery(Input):
    limit: int = Field(100, ge=1, le=MAX_PAGE_ITEMS)
    cursor: str | None = Field(None, pattern=r"^[0-9]{1,18}$", description="`next` of the page before.")


ItemT = TypeVar("ItemT")


class Page(Output, Generic[ItemT]):
    items: list[ItemT]
    total: int
    next: str | None


def first_invalid_field(error: ValidationError) -> str:
    return ".".join(map(str, error.errors()[0]["loc"]))[:128]


def explain(error: ValidationError) -> str:
    """One line that names each bad field. It never repeats a value, which may be huge or secret."""
    faults = []
    for fault in error.errors()[:MAX_FAULTS_NAMED]:
        field = ".".join(map(str, fault["loc"]))[:128]
        message = _PLAIN_WORDS.get(fault["type"], fault["msg"][:400])
        message = message.removeprefix("Value error, ")
        faults.append(f"{field}: {message}" if field else message)
    return "; ".join(faults)
