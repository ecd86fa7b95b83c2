import itertools
import random

from strida.compiler.lowering.arena import lay_out
from strida.compiler.lowering.layout import Buffer, Kind
from strida.core.rounding import CACHE_LINE


def living(nbytes, first, last):
    buffer = Buffer(Kind.ARENA, nbytes)
    buffer.first_step, buffer.last_step = first, last
    return buffer


def test_buffers_that_live_at_the_same_time_never_overlap():
    for seed in range(50):
        rng = random.Random(seed)
        buffers = [
            living(rng.randint(1, 999), n // 2, n // 2 + rng.randint(0, 6)) for n in range(60)
        ]
        size = lay_out(buffers)
        assert all(b.start % CACHE_LINE == 0 and b.start + b.nbytes <= size for b in buffers)
        for a, b in itertools.combinations(buffers, 2):
            if a.first_step <= b.last_step and b.first_step <= a.last_step:
                assert a.start + a.nbytes <= b.start or b.start + b.nbytes <= a.start


def test_neighbouring_gaps_merge():
    assert lay_out([living(64, 0, 1), living(64, 0, 2), living(64, 0, 3), living(128, 3, 3)]) == 192
