"""The manual's examples work, and its reference pages leave nothing out."""

import contextlib
import re
import shlex
import subprocess
import sys
from typing import get_args

import pytest

from rdmad.api.service import Service
from rdmad.client.core.wire import Frame, Record
from rdmad.config.settings import Config, ExpectedPorts, Quota, SimulatedDevice
from rdmad.diagnosis.classifier import CATALOGUE
from rdmad.diagnosis.runner import FINDING_IDS
from rdmad.protocol.connections import Grant
from rdmad.protocol.devices import FaultKind, SimulatedGid
from rdmad.protocol.mads import LeasedMadRequest
from rdmad.protocol.reach import LeasedRequest
from rdmad.protocol.reasons import Reason
from rdmad.server import http_front
from rdmad.server.config_file import load_config
from rdmad.server.http_guard import Guard
from rdmad.server.metrics import Metrics
from rdmad.verbs.profiles import PROFILES
from tests.support import forked
from tests.support.daemon import BIN, PATIENCE_SECONDS, eventually
from tests.support.manual import ROOT, blocks, shows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_CONFIG = ROOT / "config/rdmad.toml"


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


def run(*command, seconds=PATIENCE_SECONDS):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=seconds)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def missing_from(page, names):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert names
    return [name for name in names if f"`{name}`" not in text]


def config_keys():
    """Each as a path, such as ("pool", "limit")."""
    for name, field in Config.model_fields.items():
        keys = getattr(field.annotation, "model_fields", None)
        yield from [(name, key) for key in keys] if keys else [(name,)]


@pytest.mark.parametrize("transport", ["rdma", "tcp"])
def test_the_example_moves_an_array(start_daemon, transport):
    if transport == "rdma":
        start_daemon()
    output = run(sys.executable, "examples/move_array.py")
    assert f"Read 1048576 bytes over {transport}." in output
    assert "The arrays match." in output


@pytest.mark.timeout(300)
def test_the_example_streams_checkpoints_through_a_port_failure():
    lines = run(sys.executable, "examples/stream_checkpoints.py", "7", seconds=240).splitlines()
    transports = ["rdma", "tcp", "rdma"]
    # Each arrives during the computing that follows it, with no call into the library.
    assert [line.partition(" The store")[0] for line in lines] == [
        *(
            line
            for step, transport in enumerate(transports, 1)
            for line in (f"Sending checkpoint {step} over {transport}.", f"Checkpoint {step} arrived whole.")
        ),
        "Sent 48 MiB through 1 failover.",
    ]


@pytest.mark.parametrize("transport", ["rdma", "tcp"])
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_blocks_run(start_daemon, page, transport):
    if transport == "rdma":
        start_daemon()
    for block in blocks(page, "python"):
        output = run(sys.executable, "-c", block)
        assert "print(" not in block or transport in output.split()


def start_server(stack, log):
    output = stack.enter_context(log.open("w"))
    server = stack.enter_context(subprocess.Popen([BIN / "rdmactl", "serve", "127.0.0.1:0"], stdout=output))
    stack.callback(server.kill)
    return eventually(lambda: re.search(r"Listening on (\S+)\.\n", log.read_text()))[1]


@pytest.mark.parametrize("page", pages_with("console"))
def test_commands_print_what_the_page_shows(start_daemon, tmp_path, page):
    daemon = start_daemon()
    addresses = {"127.0.0.1:9474": daemon.address}
    steps = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]
    with contextlib.ExitStack() as stack:
        for step in steps:
            if serve := re.match(r"rdmactl serve (\S+) &\n", step):
                addresses[serve[1]] = start_server(stack, tmp_path / "serve.log")
                continue
            # An address with no stand-in is a KeyError, so no command reaches a port that is not the test's own.
            command, *expected = re.sub(r"127\.0\.0\.1:\d+", lambda found: addresses[found[0]], step).splitlines()
            program, *arguments = shlex.split(command)
            if arguments[0] in ("health", "doctor"):
                # They exit 1 for a failure, and a busy machine may miss a deadline.
                eventually(lambda a=arguments, e=expected: shows(forked.run("rdmactl", *a).stdout, e))
                continue
            if program == "rdmactl" and arguments[0] != "run":
                done = forked.run(program, *arguments)
                assert done.returncode == 0, done.stderr
                output = done.stdout
            else:
                output = curl(daemon, arguments) if program == "curl" else run(BIN / program, *arguments)
            assert shows(output, expected), f"$ {command}\n{output}"
            if arguments[0] == "ping":
                eventually(daemon.is_empty)


def curl(daemon, arguments):
    """Makes the same request without curl, which the tests do not require."""
    silent, url, *data = arguments
    assert silent == "-s" and data[:1] in ([], ["-d"]) and len(data) <= 2
    client = daemon.http()
    client.request("POST" if data else "GET", url.removeprefix(f"http://{daemon.address}"), *data[1:])
    return client.getresponse().read().decode()


def test_the_example_config_has_every_key_at_its_default():
    assert load_config(EXAMPLE_CONFIG) == Config()
    text = EXAMPLE_CONFIG.read_text(encoding="utf-8")
    keys = {path[-1] for path in config_keys()} - {"device", "quota", "port"} | {
        *ExpectedPorts.model_fields,
        *SimulatedDevice.model_fields,
        *Quota.model_fields,
    }
    assert keys == set(re.findall(r"^(?:# )?(\w+) = ", text, re.MULTILINE))


def test_the_keys_commented_out_in_the_example_config_are_valid(tmp_path):
    path = tmp_path / "rdmad.toml"
    path.write_text(re.sub(r"^# (?=\w+ = |\[\[)", "", EXAMPLE_CONFIG.read_text(encoding="utf-8"), flags=re.MULTILINE))
    assert load_config(path) != Config()


@pytest.mark.parametrize("page", pages_with("toml"))
def test_toml_blocks_are_valid_configs(tmp_path, page):
    path = tmp_path / "rdmad.toml"
    for block in blocks(page, "toml"):
        path.write_text(block)
        assert load_config(path) != Config()


async def test_every_route_is_documented():
    service = Service(Config(), simulate=True)
    app = http_front.full_app(service, Metrics(service), Guard(None, on_loopback=True, simulated=True, members=None))
    routes = [f"{route.method} {route.resource.canonical}" for route in app.router.routes() if route.method != "HEAD"]
    assert not missing_from("api.md", [route for route in routes if not route.startswith("GET /page/")])


def test_every_varlink_method_is_documented(start_daemon):
    reply = start_daemon().varlink().call("org.varlink.service.GetInterfaceDescription", interface="io.rdmad.Broker")
    assert not missing_from("api.md", re.findall(r"^method (\w+)", reply["description"], re.MULTILINE))


def test_every_metric_is_documented(start_daemon):
    names = re.findall(r"^# TYPE (\S+)", start_daemon().get("/metrics"), re.MULTILINE)
    assert not missing_from("metrics.md", names)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("configuration.md", [".".join(path) for path in config_keys()]),
        ("sizing.md", list(Reason)),
        ("api.md", [*LeasedRequest.model_fields, *Grant.model_fields]),
        ("mad-queues.md", list(LeasedMadRequest.model_fields)),
        ("jobs.md", [name for name, cause in CATALOGUE.items() if cause.rule]),
        ("health.md", FINDING_IDS),
        ("operations.md", [name for name in Quota.model_fields if name != "each"]),
        ("metrics.md", re.findall(r"- alert: (\w+)", (ROOT / "config/alerts.yml").read_text())),
        ("simulator.md", [*PROFILES, *get_args(FaultKind), *SimulatedDevice.model_fields, *SimulatedGid.model_fields]),
        ("wire-protocol.md", [*Frame.__members__, *Record.__members__]),
    ],
)
def test_every_name_is_documented(page, names):
    assert not missing_from(page, names)


def test_the_readme_lists_every_page():
    text = PAGES[0].read_text(encoding="utf-8")
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
