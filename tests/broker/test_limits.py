"""Each limit in the books, met as users have met it."""

from rdmad.host.process import Facts
from rdmad.protocol.connections import SLAB_BYTES
from tests.support.bench import Bench
from tests.support.daemon import device


def depths(booking):
    return tuple(booking.placement.rung) if booking.placement else booking.cause.reason


def test_a_tiny_memlock_limit_is_named_with_its_value_and_the_need():
    bench = Bench(device(memlock="64KiB"))
    grant = bench.show(bench.open(send_wr=4096, recv_wr=4096))
    assert [attempt.refused for attempt in grant.attempts] == ["memlock"] * 7
    assert "memlock limit is 64 KiB (65536 bytes)" in grant.detail
    assert "needs 2.051 MiB (2150400 bytes)" in grant.detail
    assert depths(bench.open(send_wr=4096, recv_wr=4096, pooled=False, block_size=64)) == (64, 64)


def test_a_pool_larger_than_memlock_starts_smaller():
    bench = Bench(device(memlock="8MiB"))
    assert depths(bench.open(send_wr=1024, recv_wr=3072)) == (256, 768)


def test_a_failed_registration_is_blamed_on_memlock_only_when_the_process_is_at_its_limit():
    bench = Bench(device())
    for pinned_bytes, reason in ((7 << 20, "memlock"), (0, "no_memory")):
        booking = bench.open(1, will_confirm=True)
        booking.holder.facts = Facts(memlock_limit_bytes=8 << 20, pinned_bytes=pinned_bytes)
        bench.refuse(booking, errno="ENOMEM", stage="register")
        assert booking.cause.reason == reason


def test_one_memlock_account_covers_all_of_a_holders_devices():
    bench = Bench("".join(device(f"sim{at}", "rxe", memlock="100MiB") for at in range(4)))
    request = {"send_wr": 128, "recv_wr": 384, "block_size": 65536}
    assert [depths(bench.open(device=f"sim{at}", **request)) for at in range(4)] == [(128, 384)] * 3 + [(16, 48)]
    assert depths(bench.open("another holder", device="sim3", **request)) == (128, 384)


def test_a_hidden_cap_on_work_requests_shrinks_later_connections_until_all_close():
    bench = Bench(device(max_total_wr=4096))
    first = bench.open(send_wr=512, recv_wr=512)
    bookings = [first, *(bench.open(send_wr=1024, recv_wr=1024) for _ in range(3))]
    assert [depths(booking) for booking in bookings] == [(512, 512), (1024, 1024), (512, 512), "no_memory"]
    for booking in bookings:
        bench.broker.close(booking)
    assert depths(bench.open(send_wr=1024, recv_wr=1024)) == (1024, 1024)


def test_the_last_quarter_of_a_budget_is_kept_for_last_rungs():
    bench = Bench('pool.limit = "8MiB"\n' + device())
    assert [depths(bench.open()) for _ in range(15)] == [(64, 192)] * 6 + [(16, 48), (64, 192), (32, 96), (16, 48)] + [
        "pool_budget"
    ] * 5
    bench = Bench('pool.limit = "8MiB"\n' + device())
    assert depths(bench.open(send_wr=512, recv_wr=1536, min_send_wr=512, min_recv_wr=1536)) == "pool_budget"


def test_the_queue_budget_counts_what_the_driver_rounds_to():
    bench = Bench(device(profile="rxe"))
    bench.open(send_wr=256, recv_wr=256, inline=0)
    assert bench.books.ledger.queues.used_bytes == 512 * 256 + 512 * 64 + 1024 * 64


def test_real_caps_beyond_the_budget_give_the_next_rung():
    bench = Bench('sizing.queue_memory = "1MiB"\n' + device())
    booking = bench.open(will_confirm=True)
    bench.confirm(booking, send_wr=8192)
    assert (booking.state, depths(booking), booking.cause.reason) == ("offered", (32, 96), "queue_budget")


def test_a_full_qp_table_is_not_halved_and_unmanaged_qps_count():
    bench = Bench(device(max_qp=3))
    bench.simulator.devices["sim0"].account.unmanaged_qps = 1
    bookings = [bench.open() for _ in range(3)]
    assert [depths(booking) for booking in bookings] == [(64, 192), (64, 192), "qp_count"]
    assert len(bookings[2].steps) == 1


def test_ten_thousand_rings_come_from_four_regions():
    bench = Bench(device(max_mr=4))
    bookings = [bench.open(send_wr=4, recv_wr=8, block_size=64) for _ in range(10_000)]
    assert {depths(booking) for booking in bookings} == {(4, 8)}
    assert bench.books.ledger.registrations_made == 4
    assert depths(bench.open()) == "no_memory"


def test_a_holder_that_drains_the_pool_is_refused_at_once_and_takes_nothing_from_others():
    bench = Bench('pool.limit = "16MiB"\n' + device())
    quiet = bench.open("quiet")
    before = bench.show(quiet)
    greedy = [bench.open("greedy") for _ in range(100)]
    assert (greedy[-1].walk, depths(greedy[-1])) == (None, "pool_budget")
    assert bench.show(quiet) == before
    bench.audit()


def test_scattered_free_blocks_make_a_ring():
    bench = Bench(device())
    bookings = [bench.open(send_wr=4, recv_wr=4) for _ in range(64)]
    for booking in bookings[::2]:
        bench.broker.close(booking)
    assert len(bench.show(bench.open()).extents) == 32
    assert bench.books.ledger.slabs_made == 1


def test_abandoned_leases_lapse_with_no_further_call():
    bench = Bench(device())
    bookings = [bench.open(ttl_seconds=300) for _ in range(1000)]
    bench.advance(299)
    bench.broker.renew(bookings[0], None)
    bench.advance(1)
    assert list(bench.books.bookings.values()) == bookings[:1]
    bench.advance(299)
    bench.assert_empty()


def test_empty_slabs_are_kept_briefly_and_then_given_back():
    bench = Bench(device())
    booking = bench.open(1, block_size=32768)
    slabs = [slab for slab, _, _ in booking.holding.runs]
    for slab in slabs:
        slab.fetched = True
    bench.broker.close(booking)
    assert bench.books.ledger.slabs.used_bytes == 2 * SLAB_BYTES
    bench.advance(5)
    assert bench.books.ledger.slabs.used_bytes == 0
    assert sorted(slab for event in bench.events for slab in event.slabs or ()) == sorted(slab.id for slab in slabs)
