"""Other people's tools agree with what the two fronts say about themselves."""

import contextlib
import os

import hypothesis
import pytest
import schemathesis
import varlink
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.daemon import PATIENCE_SECONDS

EXAMPLES = int(os.environ.get("SCHEMA_EXAMPLES", "12"))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]
# Valid values that would only make the test wait.
CEILINGS = {"count": 20, "wait_seconds": 0.01}
TOKEN = "a-token-for-the-schema-test"


def aim(case, daemon, stack):
    """Random ids find nothing, and a 404 says little about the schema."""
    if "name" in case.path_parameters:
        case.path_parameters["name"] = "resident" if "holders" in case.path else "sim0"
        return
    if "jobs" in case.path:
        daemon.fault("sim0", "refuse")
        case.path_parameters["id"] = "slurm:106"
        return
    collection = case.path.partition("/{id}")[0]
    wanted = {"mgmt_class": 9} if "mad" in collection else {"will_confirm": "confirm" in case.path, "block_size": 64}
    case.path_parameters["id"] = daemon.post(collection, **wanted)["id"]
    stack.callback(daemon.request, "DELETE", f"{collection}/{case.path_parameters['id']}")


def test_schemathesis_finds_no_server_error_and_no_drift(start_daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    daemon = start_daemon(token=TOKEN)
    daemon.open(holder="resident")
    schema = schemathesis.openapi.from_dict(daemon.get("/openapi.json"))
    operations = [each.ok() for each in schema.exclude(path="/v1/events").get_all_operations()]
    succeeded = set()

    def try_out(operation, mode):
        @hypothesis.seed(1)
        @hypothesis.settings(
            max_examples=EXAMPLES,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(generation_mode=mode), hypothesis.strategies.booleans())
        def run(case, keeps_its_path):
            for name, most in CEILINGS.items():
                if mode.is_positive and isinstance(case.body, dict) and name in case.body:
                    case.body[name] = min(case.body[name], most)
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with contextlib.ExitStack() as stack:
                if mode.is_positive and not keeps_its_path and case.path_parameters:
                    aim(case, daemon, stack)
                response = case.call(f"http://{daemon.address}", headers=headers, timeout=PATIENCE_SECONDS)
            if response.status_code == 201:
                # An offer left open would make later ones wait for its setup slot.
                daemon.request("DELETE", f"{case.path}/{response.json()['id']}")
            case.validate_response(response, checks=CHECKS)
            if response.status_code < 300:
                succeeded.add(operation.label)

        run()

    # Faults come last, since they take away the devices that the others need.
    for operation in sorted(operations, key=lambda each: "faults" in each.path):
        try_out(operation, schemathesis.GenerationMode.POSITIVE)
        if operation.query or operation.body:
            try_out(operation, schemathesis.GenerationMode.NEGATIVE)
    # Random text is no MAD.
    assert {each.label for each in operations} - succeeded <= {"POST /v1/mad/subscriptions/{id}/send"}


@pytest.fixture
def client(start_daemon):
    with varlink.Client(f"unix:{start_daemon().socket}") as client:
        yield client


def test_the_reference_varlink_client_parses_both_interfaces(client):
    assert client.get_interfaces() == ["org.varlink.service", "io.rdmad.Broker"]
    with client.open("org.varlink.service") as service:
        for name, method in (("org.varlink.service", "GetInfo"), ("io.rdmad.Broker", "Subscribe")):
            interface = varlink.Interface(service.GetInterfaceDescription(name)["description"])
            assert (interface.name, interface.get_method(method).name) == (name, method)


def test_the_reference_varlink_client_takes_a_grant_from_open_to_close(client):
    with client.open("io.rdmad.Broker") as broker, client.open("io.rdmad.Broker") as listener:
        assert next(listener.Subscribe(_more=True))["event"]["kind"] == "subscribed"
        offer = broker.Open(send_wr=32, recv_wr=32, will_confirm=True)["connection"]
        assert (offer["state"], offer["transport"], offer["send_wr"]) == ("offered", "rdma", 32)
        assert broker.Confirm(id=offer["id"])["connection"]["state"] == "active"
        assert [each["id"] for each in broker.ListConnections()["items"]] == [offer["id"]]
        broker.Close(id=offer["id"])
        assert broker.ListConnections()["total"] == 0


def test_the_reference_varlink_client_sees_errors_by_name(client):
    with client.open("io.rdmad.Broker") as broker:
        with pytest.raises(varlink.VarlinkError) as missing:
            broker.Close(id="absent")
        assert missing.value.error() == "io.rdmad.Broker.NotFound"
        assert "absent" in missing.value.parameters()["detail"]
        with pytest.raises(varlink.VarlinkError) as invalid:
            broker.Open(block_size=100)
        assert invalid.value.error() == "org.varlink.service.InvalidParameter"
        assert invalid.value.parameters()["parameter"] == "block_size"
