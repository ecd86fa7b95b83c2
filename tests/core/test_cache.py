import copy
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from strida.core import cache as caches
from strida.core.cache import Cache

TIMEOUT = 20


def misses(cache, keys):
    made = []
    for key in keys:
        assert cache.get_or_make(key, lambda key=key: made.append(key) or [key]) == [key]
    return made


def test_keys_that_are_used_once_never_evict_a_reused_one():
    cache = Cache(8)
    assert misses(cache, ["hot", "hot", *range(1000), "hot"]).count("hot") == 1
    assert len(cache) == 8


def test_a_new_working_set_replaces_an_old_one():
    cache = Cache(8)
    misses(cache, [*range(8)] * 3)
    misses(cache, "abcdef" * 3)
    assert misses(cache, "abcdef") == []


def test_the_capacity_bounds_the_sum_of_the_costs():
    cache = Cache(10, cost=lambda value: value[0])
    misses(cache, [1, 2, 3, 4, 5])
    assert cache.values() == [[4], [5]]


def test_none_is_a_value_and_an_error_is_not():
    cache = Cache(2)
    with pytest.raises(ZeroDivisionError):
        cache.get_or_make("key", lambda: 1 / 0)
    assert cache.get_or_make("key", lambda: None) is None
    assert cache.get_or_make("key", lambda: 1) is None


def test_threads_make_a_value_once_and_do_not_hold_up_other_keys():
    cache, made, started, go = Cache(4), [], threading.Event(), threading.Event()

    def make():
        made.append(object())
        started.set()
        assert go.wait(TIMEOUT)
        return made[-1]

    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(cache.get_or_make, "slow", make) for _ in range(4)]
        assert started.wait(TIMEOUT)
        assert cache.get_or_make("other", lambda: 1) == 1
        go.set()
    assert [result.result() for result in results] == made * 4


def test_makers_that_need_each_other_do_not_deadlock():
    cache, both = Cache(4), threading.Barrier(2, timeout=TIMEOUT)
    assert cache.get_or_make("self", lambda: cache.get_or_make("self", lambda: 1) + 1) == 2

    def make(other):
        both.wait()
        return cache.get_or_make(other, lambda: "inner")

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(cache.get_or_make, "a", lambda: make("b"))
        second = pool.submit(cache.get_or_make, "b", lambda: make("a"))
        assert first.result(TIMEOUT) == second.result(TIMEOUT) == "inner"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_a_thread_that_it_lacks():
    cache, started, go = Cache(4), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.get_or_make, "key", lambda: (started.set(), go.wait(TIMEOUT)))
        assert started.wait(TIMEOUT)
        if (child := os.fork()) == 0:
            cache.get_or_make("key", lambda: "child's")
            os._exit(cache.get("key") != "child's")
        go.set()
    assert os.waitpid(child, 0)[1] == 0


def test_clear_all_reaches_live_caches_and_keeps_none_alive():
    cache = Cache(4)
    misses(cache, "ab")
    duplicate = copy.deepcopy(cache)
    assert misses(duplicate, "a") == ["a"]
    caches.clear_all()
    assert len(cache) == len(duplicate) == 0
    reference = weakref.ref(cache)
    del cache
    assert reference() is None
