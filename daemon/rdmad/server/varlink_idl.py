"""The varlink interface description, written from the operations' models."""

import functools
import textwrap
from typing import Any

from pydantic import BaseModel

from rdmad.api.operations import OPERATIONS
from rdmad.protocol.errors import PROBLEMS, Invalid, ProblemDetails
from rdmad.protocol.events import Event
from rdmad.runtime.varlink import INTERFACE

SERVICE_INTERFACE = "org.varlink.service"
SERVICE_DESCRIPTION = """\
interface org.varlink.service

method GetInfo() -> (vendor: string, product: string, version: string, url: string, interfaces: []string)
method GetInterfaceDescription(interface: string) -> (description: string)

error InterfaceNotFound (interface: string)
error MethodNotFound (method: string)
error MethodNotImplemented (method: string)
error InvalidParameter (parameter: string)
error PermissionDenied ()
error ExpectedMore ()
"""

_SCALARS = {"string": "string", "integer": "int", "number": "float", "boolean": "bool"}

Schema = dict[str, Any]


def _comment(text: str, indent: str = "") -> str:
    return "".join(f"{indent}# {line}\n" for line in textwrap.wrap(text, 110))


class _Writer:
    def __init__(self) -> None:
        self.types: dict[str, str] = {}

    def type_of(self, schema: Schema, definitions: Schema) -> str:
        if "$ref" in schema:
            name: str = schema["$ref"].rpartition("/")[2]
            definition = definitions[name]
            if "properties" not in definition:
                return self.type_of(definition, definitions)
            self.types[name] = self.fields(definition, definitions)
            return name
        if "anyOf" in schema:
            return "?" + self.type_of(schema["anyOf"][0], definitions)
        if schema["type"] == "array":
            return "[]" + self.type_of(schema["items"], definitions)
        if schema["type"] == "object":
            return "[string]" + self.type_of(schema["additionalProperties"], definitions)
        # Enumerations stay strings, so that a later release can add to them.
        return _SCALARS[schema["type"]]

    def fields(self, schema: Schema, definitions: Schema) -> str:
        lines = []
        for name, field in schema["properties"].items():
            kind = self.type_of(field, definitions)
            optional = name not in schema.get("required", ()) and not kind.startswith("?")
            lines.append(f"{_comment(field.get('description', ''), '  ')}  {name}: {'?' * optional}{kind}")
        return "(\n" + ",\n".join(lines) + "\n)" if lines else "()"

    def model(self, model: type[BaseModel], *, sent: bool, wrapper: str | None = None) -> str:
        schema = model.model_json_schema(mode="serialization" if sent else "validation")
        fields = self.fields(schema, schema.get("$defs", {}))
        if not wrapper:
            return fields
        self.types[model.__name__] = fields
        return f"({wrapper}: {model.__name__})"


@functools.cache
def description() -> str:
    writer = _Writer()
    members = [
        f"{_comment(each.summary)}method {each.name}{writer.model(each.parameters, sent=False)} -> "
        f"{writer.model(each.result, sent=True, wrapper=each.wrapper)}"
        for each in OPERATIONS.values()
        if each.on_socket
    ]
    members.append(
        _comment("Streams what the caller must act on, or with `all` every event. Call it with `more`.")
        + f"method Subscribe(all: ?bool) -> {writer.model(Event, sent=True, wrapper='event')}"
    )
    details = writer.model(ProblemDetails, sent=True)
    members += [
        f"{_comment(kind.__doc__ or '')}error {name} {details}"
        for name, kind in PROBLEMS.items()
        if kind is not Invalid
    ]
    types = [f"type {name} {fields}" for name, fields in writer.types.items()]
    return (
        "\n\n".join([f"# The resource manager for RDMA on this host.\ninterface {INTERFACE}", *types, *members]) + "\n"
    )
