from gateway.bounded import MAX_REMEMBERED_BYTES, TTL_MS, forget_expired, remember
from gateway.clock import now_ms


def test_sized_entries_expire_and_others_stay():
    table = {}
    remember(table, "key", 1, size=10)
    remember(table, "learned", 2)
    forget_expired(now_ms())
    assert len(table) == 2
    forget_expired(now_ms() + TTL_MS)
    assert table == {"learned": 2}


def test_tables_share_one_byte_bound_and_the_oldest_entry_goes():
    one, other, size = {}, {}, MAX_REMEMBERED_BYTES // 3
    for table, key in ((one, "a"), (other, "b"), (one, "c")):
        remember(table, key, None, size=size)
    assert (list(one), list(other)) == (["c"], ["b"])
