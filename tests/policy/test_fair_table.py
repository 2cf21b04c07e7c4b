from hypothesis import given, settings
from hypothesis import strategies as st

from rdmad.runtime.fair_table import FairTable


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40)), max_size=200))
def test_nobody_is_pushed_out_of_a_fair_share(puts):
    table, owners = FairTable(9), {}
    for owner, key in puts:
        owners[key] = owner
        if (evicted := table.put(owner, key, key)) is not None:
            assert list(owners.values()).count(owners[evicted]) > 3
            del owners[evicted]
        assert set(table) == set(owners) and len(table) <= 9
