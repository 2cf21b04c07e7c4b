"""Ports and devices that fail, and admission when everybody comes back at once."""

from tests.support.bench import Bench
from tests.support.daemon import device


def test_a_port_flap_interrupts_and_restores():
    bench = Bench(device())
    plain, confirmed = bench.open(), bench.open(will_confirm=True)
    bench.confirm(confirmed)
    bench.fault("sim0", "port_down")
    assert (plain.state, confirmed.state) == ("interrupted", "interrupted")
    assert bench.show(bench.open()).reason == "port_down"
    bench.fault("sim0", "port_up")
    assert (plain.state, confirmed.state) == ("active", "interrupted")


def test_a_connection_keeps_its_blocks_on_tcp_and_returns_on_them():
    bench = Bench(device())
    booking = bench.open()
    extents = bench.show(booking).extents
    bench.fault("sim0", "port_down")
    bench.refuse(booking)
    assert (bench.show(booking).reason, bench.show(booking).extents) == ("port_down", extents)
    bench.fault("sim0", "port_up")
    bench.broker.retry(booking)
    grant = bench.show(booking)
    assert (grant.transport, grant.extents, len(grant.attempts), grant.detail) == (
        "rdma",
        extents,
        1,
        "64/192 on simulated sim0 port 1.",
    )


def test_the_other_port_of_the_same_device_is_tried():
    bench = Bench(device(ports=2))
    booking = bench.open()
    bench.fault("sim0", "port_down", port=1)
    bench.refuse(booking)
    assert (booking.state, booking.placement.port, bench.books.ledger.registrations_made) == ("active", 2, 1)


def test_a_removal_announced_twice_frees_once_and_spares_a_processs_blocks():
    bench = Bench(device())
    leased, process, strict = bench.open(), bench.open(1), bench.open(2, fallback=False)
    bench.fault("sim0", "remove")
    bench.fault("sim0", "remove")
    bench.audit()
    assert [bench.show(booking).reason for booking in (leased, process)] == ["no_device"] * 2
    assert (bool(leased.holding.runs), bool(process.holding.runs)) == (False, True)
    assert (strict.state, strict.on_tcp) == ("interrupted", False)
    assert [event.kind for event in bench.events] == ["device_removed"]
    assert bench.books.ledger.registrations == 0


def test_a_lapsed_offer_frees_its_slot_but_not_a_processs_blocks():
    bench = Bench(device())
    leased, process = bench.open(will_confirm=True), bench.open(1, will_confirm=True)
    bench.advance(15)
    bench.audit()
    assert [bench.show(booking).reason for booking in (leased, process)] == ["offer_lapsed"] * 2
    assert (bool(leased.holding.runs), bool(process.holding.runs)) == (False, True)


def test_a_renamed_device_keeps_its_guid_its_rules_and_its_connections():
    bench = Bench(device("hfi1_0", "rdmavt"))
    booking = bench.open(device="hfi1_0")
    before = bench.show(booking)
    bench.fault("hfi1_0", "rename", new_name="mlx5_9")
    bench.broker.retry(booking)
    after = bench.show(booking)
    assert (after.device, after.device_id, after.gid, after.inline, after.state) == (
        "mlx5_9",
        before.device_id,
        before.gid,
        0,
        "active",
    )


def test_holders_are_admitted_in_turn():
    bench = Bench("admission.setups_per_device = 4\n" + device())
    crowd = [bench.open("crowd", will_confirm=True, block_size=64) for _ in range(5000)]
    single = bench.open("single", will_confirm=True)
    bench.confirm(crowd[0])
    bench.confirm(crowd[1])
    assert single.state == "offered"
    assert [booking.state for booking in crowd[:6]] == ["active"] * 2 + ["offered"] * 3 + ["new"]


def test_the_wait_for_a_slot_is_bounded_and_ends_in_busy():
    bench = Bench("admission.setups_per_device = 1\n" + device())
    bench.open(will_confirm=True)
    late = bench.open(will_confirm=True)
    bench.advance(4.9)
    assert late.walk
    bench.advance(0.1)
    assert bench.show(late).reason == "busy"


def test_a_device_that_keeps_failing_is_rested_and_tried_again_later():
    bench = Bench(device("sim0") + device("sim1"))
    bench.fault("sim0", "fail_create", errno="EIO", count=5)
    tried = [[attempt.device for attempt in bench.show(bench.open()).attempts] for _ in range(5)]
    assert tried == [["sim0", "sim1"]] * 3 + [["sim1"]] * 2
    bench.advance(5)
    assert bench.show(bench.open(device="sim0")).reason == "device_resting"
    bench.advance(10)
    assert bench.show(bench.open()).device == "sim0"


def test_one_holders_refusals_do_not_rest_a_healthy_device():
    bench = Bench(device())
    for _ in range(20):
        bench.refuse(bench.open("broken", will_confirm=True), errno="EIO")
    assert bench.show(bench.open()).device == "sim0"
