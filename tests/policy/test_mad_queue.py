import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from rdmad.policy.mad_queue import MAX_SOURCES_NAMED, HostBudget, MadQueue, Message

MAD = bytes(256)
TIMEOUT = Message(True, 999, b"", bytes(24))


def flood(queue, lid, count, mad=MAD):
    for _ in range(count):
        queue.offer((lid, b""), mad)


def drain(queue):
    return [queue.take() for _ in range(len(queue))]


def test_two_floods_cannot_keep_a_quiet_source_out():
    queue = MadQueue(HostBudget(1 << 30), 1 << 20, 100)
    for _ in range(500):
        flood(queue, 1, 1)
        flood(queue, 2, 1)
    flood(queue, 3, 5)
    assert [message.lid for message in drain(queue)][-5:] == [3] * 5


def test_a_long_message_counts_by_its_size():
    queue = MadQueue(HostBudget(1 << 30), 100_000, None)
    flood(queue, 1, 10, bytes(30_000))
    assert (len(queue), queue.dropped) == (3, 7)


def test_subscribers_that_stop_reading_do_not_use_up_the_hosts_share_against_others():
    host = HostBudget(200_000)
    stalled, reader = [MadQueue(host, 150_000, None) for _ in range(2)], MadQueue(host, 150_000, None)
    for queue in stalled:
        queue.deliver(TIMEOUT)
        for lid in range(1000):
            flood(queue, lid, 1)
    flood(reader, 1, 50)
    assert (len(reader), reader.dropped) == (50, 0)
    assert host.used_bytes <= host.limit_bytes
    assert all(drain(queue)[0] == TIMEOUT for queue in stalled)


def test_the_noisiest_source_is_named_among_thousands_in_a_bounded_table():
    queue = MadQueue(HostBudget(1 << 30), 1 << 20, 10)
    for lid in range(2, 5000):
        flood(queue, lid, 1)
        flood(queue, 1, 1)
    assert len(queue.sources) <= MAX_SOURCES_NAMED
    assert max(queue.sources, key=queue.sources.get) == (1, b"")


def test_the_bytes_counted_cover_the_memory_used_however_many_sources_there_are():
    for sources in (1, 60_000):
        tracemalloc.start()
        queue = MadQueue(HostBudget(1 << 30), 4 << 20, None)
        for number in range(15_000):
            queue.offer((number % sources, number.to_bytes(16) if sources > 1 else b""), MAD)
        used_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert 0.7 * queue.unsolicited_bytes < used_bytes <= queue.unsolicited_bytes <= 4 << 20


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from("ooootr"), st.integers(0, 1), st.integers(0, 3), st.sampled_from([256, 3000])),
        max_size=80,
    )
)
def test_bounds_hold_order_is_kept_and_every_arrival_is_accounted_for(actions):
    host = HostBudget(12_000)
    queues, taken = [MadQueue(host, 9000, 6), MadQueue(host, 9000, None)], [[], []]
    for number, (action, which, lid, size) in enumerate(actions):
        queue, mad = queues[which], number.to_bytes(4).ljust(size, b"\0")
        if action == "o":
            queue.offer((lid, b""), mad)
        elif action == "t":
            queue.deliver(TIMEOUT._replace(mad=mad))
        elif len(queue):
            taken[which].append(queue.take())
        assert queues[0].unsolicited <= 6
        assert queue.unsolicited_bytes <= 9000
        assert sum(each.unsolicited_bytes for each in queues) <= 12_000
    for queue, messages in zip(queues, taken, strict=True):
        messages += drain(queue)
        assert [each.mad for each in messages] == sorted(each.mad for each in messages)
        assert sum(each.timed_out for each in messages) == queue.timeouts
        assert len(messages) + queue.dropped == queue.received + queue.timeouts
    assert host.used_bytes == 0


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from("oootr"),
            st.integers(0, 1),
            st.integers(0, 2),
            st.lists(st.sampled_from([256, 256, 3000]), min_size=1, max_size=12),
        ),
        max_size=25,
    )
)
def test_offering_many_at_once_is_the_same_as_one_by_one(actions):
    def outcome(at_once):
        host = HostBudget(20_000)
        queues, seen = [MadQueue(host, 15_000, 9), MadQueue(host, 12_000, None)], []
        for number, (action, which, lid, sizes) in enumerate(actions):
            queue, mads = queues[which], [bytes([number, at]).ljust(size) for at, size in enumerate(sizes)]
            if action == "t":
                queue.deliver(TIMEOUT)
            elif action == "r":
                seen += [queue.take() for _ in range(min(len(queue), len(sizes)))]
            elif at_once:
                queue.offer_all((lid, b""), mads)
            else:
                for mad in mads:
                    queue.offer((lid, b""), mad)
            seen.append((host.used_bytes, queue.received, queue.dropped, queue.high_water, queue.high_water_bytes))
        return seen, [(drain(queue), queue.sources) for queue in queues]

    assert outcome(True) == outcome(False)
