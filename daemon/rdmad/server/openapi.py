"""The OpenAPI document, written from the operations' models."""

import functools
import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import to_json

from rdmad.api.operations import OPERATIONS, Operation
from rdmad.api.operations.table import Http
from rdmad.monitor.status import VERSION
from rdmad.server.field_words import MEANINGS
from rdmad.server.http_guard import PROBLEM_TYPE, HttpProblem

Schema = dict[str, Any]

_PLAIN_ROUTES = {
    "/": ("The status page.", "text/html"),
    "/healthz": ("The daemon is answering.", "application/json"),
    "/readyz": ("The first scan of the devices has finished.", "application/json"),
    "/metrics": ("Prometheus metrics.", "text/plain"),
    "/v1/events": ("Server-sent events.", "text/event-stream"),
}


def _schema(model: type[BaseModel], mode: JsonSchemaMode, components: Schema) -> Schema:
    schema = model.model_json_schema(mode=mode, ref_template="#/components/schemas/{model}")
    components.update(parts := schema.pop("$defs", {}))
    for part in (schema, *parts.values()):
        for name, field in part.get("properties", {}).items():
            if words := MEANINGS.get(f"{part['title']}.{name}") or MEANINGS.get(name):
                field.setdefault("description", words)
    return schema


def _content(media_type: str, model: type[BaseModel], components: Schema) -> Schema:
    components[model.__name__] = _schema(model, "serialization", components)
    return {media_type: {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}


def _describe(operation: Operation, route: Http, components: Schema) -> Schema:
    inputs = _schema(route.parameters or operation.parameters, "validation", components)
    in_path = re.findall(r"{(\w+)}", route.path)
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": inputs["properties"].pop(name)} for name in in_path
    ]
    inputs["required"] = [name for name in inputs.get("required", ()) if name not in in_path]
    success: Schema = {"description": "Success."}
    if route.status != 204:
        success["content"] = _content("application/json", operation.result, components)
    entry: Schema = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": parameters,
        "responses": {str(route.status): success},
    }
    if route.method == "POST":
        entry["requestBody"] = {
            "required": bool(inputs["required"]),
            "content": {"application/json": {"schema": inputs}},
        }
    else:
        # A query string has no null.
        parameters += [
            {
                "name": name,
                "in": "query",
                "description": field.get("description"),
                "schema": field.get("anyOf", [field])[0],
            }
            for name, field in inputs["properties"].items()
        ]
    if route.method != "GET":
        entry["security"] = [{"token": []}]
    return entry


@functools.cache
def document() -> bytes:
    components: Schema = {}
    paths: dict[str, Schema] = {
        path: {
            "get": {"summary": summary, "responses": {"200": {"description": "Success.", "content": {media_type: {}}}}}
        }
        for path, (summary, media_type) in _PLAIN_ROUTES.items()
    }
    for operation in OPERATIONS.values():
        if route := operation.http:
            paths.setdefault(route.path, {})[route.method.lower()] = _describe(operation, route, components)
    problem = {"description": "A problem.", "content": _content(PROBLEM_TYPE, HttpProblem, components)}
    for methods in paths.values():
        for entry in methods.values():
            entry["responses"]["default"] = problem
    return to_json(
        {
            "openapi": "3.1.0",
            "info": {"title": "rdmad", "version": VERSION, "summary": "The resource manager for RDMA on a Linux host."},
            "paths": paths,
            "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        }
    )
