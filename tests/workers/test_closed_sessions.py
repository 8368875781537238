"""The cache of closed sessions evicts by age and by capacity, oldest first."""

from phonoprint.workers.closed_sessions import ClosedSessions


def create_cache(close_times, **options):
    """Return a cache whose entries are their close times, and the list of its evicted ids."""
    evicted_ids = []
    cache = ClosedSessions(
        close_times,
        get_close_time=float,
        retention_seconds=10,
        on_evict=evicted_ids.append,
        **options,
    )
    return cache, evicted_ids


def test_restored_entries_expire_in_order_of_close_time():
    cache, evicted_ids = create_cache({"third": 7, "first": 1, "second": 5})
    cache.evict_expired(now=15)
    assert evicted_ids == ["first", "second"]
    assert (cache.get("second"), cache.get("third")) == (None, 7)


def test_a_full_cache_evicts_the_oldest_entry_even_after_it_is_replaced():
    cache, evicted_ids = create_cache({"first": 1, "second": 2}, capacity=2)
    cache.put("first", 1)
    assert evicted_ids == []
    cache.put("third", 3)
    assert evicted_ids == ["first"]


def test_a_discarded_entry_is_not_reported_as_evicted():
    cache, evicted_ids = create_cache({"first": 1})
    cache.discard("first")
    cache.discard("unknown")
    cache.evict_expired(now=100)
    assert (cache.get("first"), evicted_ids) == (None, [])
