"""Whether the node has the ports that it should have, at their rates."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from rdmad.config.settings import Doctor, ExpectedPorts
from rdmad.diagnosis.check import Check, some_of
from rdmad.diagnosis.findings import Finding
from rdmad.diagnosis.port_history import MAX_PORTS_OF_ADAPTER, is_the_nodes_own
from rdmad.diagnosis.rails import like_ports
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.devices import Device, Port
from rdmad.protocol.severity import Severity

LINK_UP = 5
SLOW_FIX = "Reseat or replace the cable, and check the switch port's speed."

Ports = dict[str, tuple[Device, Port]]


def advice_for(device: Device, port: Port) -> str:
    if port.state == "active":
        return f"Give {some_of(port.netdevs) or 'its interface'} an IP address."
    if port.link_layer != "ethernet" and port.physical_state == LINK_UP and port.sm_lid:
        return (
            "The link is up and a subnet manager is there, but it has not activated the port. A virtual function "
            "needs a GUID of its own, and a manager with virtualization on. Else read the manager's log."
        )
    if port.state in ("init", "armed"):
        return "The link is up, but no subnet manager has configured it: start opensm on one host, or the switch's own."
    tries = "".join(f" Try: ip link set {name} up" for name in port.netdevs[:1])
    return (
        "Check its physical function." if device.virtual_function else "Check the cable and the switch's port."
    ) + tries


def _all_down(ports: Ports, severity: Severity) -> Iterator[Finding]:
    for subject, (device, port) in sorted(ports.items()):
        if len(device.ports) <= MAX_PORTS_OF_ADAPTER:
            if port.state != "active":
                text = f"The port is {port.state}, so no RDMA traffic can use it."
                yield Finding("port_down", severity, subject, text, advice_for(device, port))
        elif port is device.ports[0] and not any(each.state == "active" for each in device.ports):
            fix = "In switchdev mode they stand for other functions, and do no RDMA. Put the device in devices.exclude."
            yield Finding("port_down", severity, device.name, f"None of its {len(device.ports)} ports is active.", fix)


def _is_slow(port: Port, rate_gbps: float | None) -> bool:
    return rate_gbps is not None and port.rate_gbps is not None and port.rate_gbps < rate_gbps


def _likely_missing(node: Snapshot, ports: Ports) -> Ports:
    """Of the ports that are down, those that do not seem to be merely unused."""
    down = {name: each for name, each in ports.items() if not each[1].works}
    among_working = {
        each.subject for group in like_ports(node) if any(each.port.works for each in group) for each in group
    }
    signs = (node.past.worked, lambda name: down[name][1].state in ("init", "armed"), among_working.__contains__)
    return next(filter(None, ({name: down[name] for name in down if sign(name)} for sign in signs)), down)


def _shortfall(
    node: Snapshot, subject: str, ports: Ports, count: int | None, rate_gbps: float | None
) -> Iterator[Finding]:
    """With no count, every port that works must have the rate."""
    working = {name: port for name, (_, port) in ports.items() if port.works}
    good = [port for port in working.values() if not _is_slow(port, rate_gbps)]
    if len(good) >= (len(working) if count is None else count):
        return
    # Beside InfiniBand rails, a slower Ethernet port is the front end, and not a rail that has become slow.
    layers = {port.link_layer for port in (good or working.values())}
    slow = {
        name: port
        for name, port in working.items()
        if _is_slow(port, rate_gbps) and (port.link_layer in layers or count is None)
    }
    if count and len(good) + len(slow) < count:
        text = f"{len(good) + len(slow)} ports are active, and the config expects {count}."
        yield Finding(
            "ports_missing", "failure", subject, text, "Look for a lost adapter with lspci and dmesg, or a lost link."
        )
        yield from _all_down(_likely_missing(node, ports), "failure")
    for name, port in slow.items():
        text = f"It runs at {port.rate_gbps:g} Gb/s, and the config expects {rate_gbps:g}."
        yield Finding("port_slow", "failure", name, text, SLOW_FIX)


def _names(wanted: ExpectedPorts, subject: str) -> bool:
    return fnmatchcase(subject, wanted.name) or fnmatchcase(subject.partition("/")[0], wanted.name)


def severity_of_loss(expected: Doctor, subject: str, rate_gbps: float | None) -> Severity:
    """Only a warning for a port that the config shows to be none of those that jobs need."""
    if any(_names(wanted, subject) for wanted in expected.port):
        return "failure"
    if expected.expect_ports is None:
        return "warning" if expected.port else "failure"
    return "warning" if rate_gbps and rate_gbps < (expected.expect_rate_gbps or 0) else "failure"


def _rule(node: Snapshot) -> Iterator[Finding]:
    expected = node.expected
    devices = [each for each in node.devices if each.not_a_rail != "switch_management"]
    ports = {f"{device.name}/{port.number}": (device, port) for device in devices for port in device.ports}
    yield from _shortfall(node, "host", ports, expected.expect_ports, expected.expect_rate_gbps)
    for wanted in expected.port:
        named = {
            subject: each for subject, each in ports.items() if _names(wanted, subject) and is_the_nodes_own(each[0])
        }
        count = max(1, len(named)) if wanted.count is None else wanted.count
        yield from _shortfall(node, wanted.name, named, count, wanted.rate_gbps)
    # Once the config says what is expected, any other port is merely uncabled.
    if node.has_expectations:
        return
    severity: Severity = "warning" if any(port.state == "active" for _, port in ports.values()) else "failure"
    yield from _all_down(ports, severity)


CHECK = Check("ports", ("ports_missing", "port_down", "port_slow"), _rule, rank=1)
