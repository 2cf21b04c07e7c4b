"""Every name that a program may have been written against is still there."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.daemon import environment

pytestmark = pytest.mark.timeout(300)

_PRINT_NAMES = """
import inspect, json, re, rdmad, rdmad.cli.main, rdmad.server.main

def of_callable(name, function):
    yield name
    if inspect.isfunction(function):
        for at, each in enumerate(inspect.signature(function).parameters.values()):
            if each.kind is not each.VAR_KEYWORD:
                yield f"{name}({at if each.kind is each.POSITIONAL_OR_KEYWORD else ''}: {each.name} = {each.default})"

def of_module(module):
    for name in module.__all__:
        thing = getattr(module, name)
        yield from of_callable(name, thing)
        if inspect.isclass(thing):
            yield from (f"{name} is a {base.__name__}" for base in thing.__mro__)
            yield from (f"{name}.{field}" for field in getattr(thing, "model_fields", ()))
            for member in dir(thing):
                if not member.startswith("_") or re.match("__a(enter|exit|iter|next|wait)", member):
                    yield from of_callable(f"{name}.{member}", inspect.getattr_static(thing, member))

def of_command(name, command):
    yield from (f"{name} {flag}" for parameter in command.params for flag in parameter.opts)
    for below, each in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {below}", each)

commands = [*of_command("rdmactl", rdmad.cli.main.main), *of_command("rdmad", rdmad.server.main.main)]
print(json.dumps([*of_module(rdmad), *of_module(rdmad.testing), *commands]))
"""


def test_in_the_library_and_the_commands(released):
    command = [sys.executable, "-c", _PRINT_NAMES]
    old, new = (set(json.loads(subprocess.check_output(command, env=environment(code)))) for code in (released, None))
    assert {"Connection.read(2: offset = 0)", "rdmactl ping --no-fallback"} <= old
    assert sorted(old - new) == []


def served_names(daemon):
    schema = daemon.get("/openapi.json")
    yield from (f"{method} {path}" for path, methods in schema["paths"].items() for method in methods)
    for name, model in schema["components"]["schemas"].items():
        yield from (f"{name}.{field}" for field in model.get("properties", ()))
    reply = daemon.varlink().call("org.varlink.service.GetInterfaceDescription", interface="io.rdmad.Broker")
    for member in re.sub(r" *#.*\n", "", reply["description"]).split("\n\n")[1:]:
        name = re.match(r"\w+ \w+", member)[0]
        if name in ("method ReportFromRoot", "method RunPlan", "type PlannedRung"):
            continue  # The manual keeps these for rdmad's own parts.
        yield name
        yield from (f"{name} {field}" for field in re.findall(r"\w+: [^\s,)]+", member))
    yield from re.findall(r"^# TYPE (.*)", daemon.get("/metrics"), re.MULTILINE)


def test_in_the_routes_methods_and_metrics(start_daemon, released):
    old, new = (set(served_names(start_daemon(code=code))) for code in (released, None))
    assert {"post /v1/connections", "method Pin size_bytes: int", "rdmad_fallbacks_total counter"} <= old
    assert sorted(old - new) == []
