import json

import pytest
from openapi_spec_validator import validate

from rdmad.server import openapi
from rdmad.server.field_words import MEANINGS
from tests.support.daemon import Daemon, device, eventually


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as daemon:
        yield daemon


def test_the_default_devices_say_that_they_are_simulated(daemon):
    page = daemon.get("/v1/devices")
    assert [(each["name"], each["driver"], each["simulated"]) for each in page["items"]] == [
        ("sim0", "mlx5", True),
        ("sim1", "mlx5", True),
        ("sim2", "mana", True),
    ]
    assert [bool(each["illustrative"]) for each in page["items"]] == [False, False, True]
    assert daemon.get("/readyz") == daemon.get("/healthz") == {"status": "ok"}


def test_the_schema_is_valid_openapi(daemon):
    validate(daemon.get("/openapi.json"))


@pytest.mark.parametrize(
    "body",
    [
        {"send_wr": 0},
        {"send_wr": "64"},
        {"recv_wr": True},
        {"sendwr": 64},
        {"block_size": 100},
        {"peer": "example"},
        {"peer": 5},
        {"min_inline": 65},
        {"ttl_seconds": 0},
        {"holder": "pid:1"},
        {"fallback": "no"},
    ],
    ids=json.dumps,
)
def test_an_invalid_request_names_the_field(daemon, body):
    status, problem, headers = daemon.request("POST", "/v1/connections", body)
    assert (status, headers["Content-Type"], [problem["field"]]) == (422, "application/problem+json", list(body))
    assert problem["detail"].startswith(problem["field"])


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/connections", b"{", 422),
        ("POST", "/v1/connections", b"[]", 422),
        ("POST", "/v1/connections", b"\xff\xfe", 422),
        ("POST", "/v1/connections/nope/confirm", b"", 404),
        ("GET", "/v1/connections?limit=1001", None, 422),
        ("GET", "/v1/connections?cursor=x", None, 422),
        ("GET", "/v1/nothing", None, 404),
        ("PUT", "/v1/connections", None, 405),
        ("POST", "/v1/sim/devices/sim9/faults", {"kind": "remove"}, 404),
        ("POST", "/v1/sim/devices/sim0/faults", {"kind": "fragment"}, 422),
        ("POST", "/v1/sim/devices/sim0/faults", {"kind": "fail_create", "errno": "EWHAT"}, 422),
    ],
)
def test_every_error_is_a_problem(daemon, method, path, body, status):
    response = daemon.request(method, path, body)
    assert (response.status, response.body["status"]) == (status, status)
    assert response.headers["Content-Type"] == "application/problem+json"


def test_lists_are_paged_and_total_obeys_the_filters(daemon):
    holder = "a/{b} c"
    made = [daemon.open(holder=holder, device="sim1" if number < 5 else "absent") for number in range(7)]
    query = "/v1/connections?holder=a/{b}+c&limit=3&transport=rdma"
    first = daemon.get(query)
    daemon.close(made[0])
    second = daemon.get(f"{query}&cursor={first['next']}")
    assert (first["total"], second["total"], second["next"]) == (5, 4, None)
    assert first["items"] + second["items"] == made[:5]
    assert daemon.get("/v1/holders/a%2F%7Bb%7D%20c")["connections"] == 6
    assert daemon.metric("rdmad_connections", device="sim1", transport="rdma") == 4


def test_a_lease_lapses_unless_it_is_renewed(daemon):
    brief, renewed = daemon.open(ttl_seconds=0.2), daemon.open(ttl_seconds=300)
    daemon.act(renewed, "renew", ttl_seconds=0.3)
    for connection in (brief, renewed):
        eventually(lambda: daemon.request("GET", f"/v1/connections/{connection['id']}").status == 404)  # noqa: B023


def test_a_host_with_no_device_is_healthy_and_says_why_it_gives_tcp(start_daemon):
    daemon = start_daemon("simulate.device = []")
    assert daemon.get("/v1/devices")["items"] == []
    connection = daemon.open()
    assert (connection["transport"], connection["reason"], connection["attempts"]) == ("tcp", "no_device", [])
    assert daemon.metric("rdmad_fallbacks_total", reason="no_device") == 1
    assert daemon.request("POST", "/v1/connections", {"fallback": False}).status == 409


def test_without_the_flag_nothing_is_simulated_and_changes_need_a_token(start_daemon):
    daemon = start_daemon(device(), simulate=False)
    assert not any(each["simulated"] for each in daemon.get("/v1/devices")["items"])
    response = daemon.request("POST", "/v1/connections")
    assert (response.status, "token_file" in response.body["detail"]) == (401, True)


@pytest.mark.parametrize("offered", [None, "Bearer wrong", "Basic secret", "Bearer sécret", "Bearer "])
def test_a_write_with_no_token_or_a_wrong_one_is_401(start_daemon, offered):
    daemon = start_daemon(token="secret")
    headers = {} if offered is None else {"Authorization": offered}
    connection = daemon.open()
    for method, path in (("POST", "/v1/connections"), ("DELETE", f"/v1/connections/{connection['id']}")):
        assert daemon.request(method, path, headers=headers).status == 401
    assert daemon.request("GET", "/v1/connections", headers=headers).body["total"] == 1


def test_openapi_describes_every_field_and_no_meaning_is_left_unused():
    def fields(node):
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from fields(child)
        if isinstance(node, dict) and "in" in node and "schema" in node:
            yield node["name"], node.get("description") or node["schema"].get("description")
        elif isinstance(node, dict) and node.get("type") == "object":
            yield from ((name, each.get("description")) for name, each in node.get("properties", {}).items())

    found = set(fields(json.loads(openapi.document())))
    assert not [name for name, words in found if not words]
    assert not [name for name, words in MEANINGS.items() if (name.rpartition(".")[2], words) not in found]
