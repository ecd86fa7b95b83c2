import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from strida.core.variants import Variants


def serve(variants, n, make=None):
    """A variant is the parity that it serves."""
    return variants.find_or_make(
        lambda v: v if v[0] == n % 2 else None, make or (lambda: (n % 2, n))
    )


def test_threads_that_miss_together_make_one_variant_and_hold_up_no_other_caller():
    variants, made = Variants(4), []
    has_started, may_finish = threading.Event(), threading.Event()
    serve(variants, 0)

    def make():
        made.append(0)
        has_started.set()
        assert may_finish.wait(20)
        return (1, "made")

    with ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(serve, variants, n, make) for n in (1, 3, 5, 7, 9)]
        assert has_started.wait(20)
        assert pool.submit(serve, variants, 2).result(20) == (0, 0)
        may_finish.set()
        assert [each.result() for each in waiting] == [(1, "made")] * 5
    assert len(made) == 1


def test_the_least_recently_used_goes_first():
    variants = Variants(2)
    for n in (1, 2, 1, 3):
        variants.find_or_make(lambda v, n=n: v if v == n else None, lambda n=n: n)
    assert list(variants) == [3, 1]


def test_an_error_is_not_kept():
    variants = Variants(2)
    with pytest.raises(ZeroDivisionError):
        serve(variants, 1, lambda: 1 / 0)
    assert serve(variants, 3) == (1, 3)
