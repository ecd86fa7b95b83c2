import threading
import time
import types

import pytest

from strida.backends import block_pool
from strida.backends.block_pool import SPARE_BYTES, BlockPool, fitting_sizes

LARGE = 2 * SPARE_BYTES


class Memory:
    """Stands for a block, at no cost."""

    def __init__(self, size):
        self.size = size


class Harness:
    """A pool with a clock that the test sets, and a count of what it allocated."""

    def __init__(self):
        self.now, self.allocations = 0.0, 0
        self.pool = BlockPool(self.allocate)
        self.program = self.pool.new_user()

    def allocate(self, size):
        self.allocations += 1
        return Memory(size)

    def take(self, nbytes, **options):
        return self.pool.take(fitting_sizes(nbytes, 1.5), self.program, **options)

    def allocations_of(self, sizes, pause=0):
        before = self.allocations
        for nbytes in sizes:
            self.now += pause
            self.pool.sweep()
            assert self.take(nbytes).size >= nbytes
        return self.allocations - before


@pytest.fixture
def harness(monkeypatch):
    made = Harness()
    clock = types.SimpleNamespace(monotonic=lambda: made.now, sleep=time.sleep)
    monkeypatch.setattr(block_pool, "time", clock)
    yield made
    made.pool.clear()


def test_sizes_that_never_come_back_are_not_kept(harness):
    harness.allocations_of(int(2**20 * 1.2**n) for n in range(40))
    assert harness.pool.held_bytes <= SPARE_BYTES


def test_results_that_were_all_alive_at_once_are_not_kept(harness):
    results = [harness.take(SPARE_BYTES // 4) for _ in range(50)]
    assert len(set(results)) == 50
    assert harness.pool.held_bytes <= SPARE_BYTES


@pytest.mark.parametrize("sizes", [[2**20], [LARGE], [LARGE, 3 * LARGE, LARGE // 3, 2**16]])
@pytest.mark.parametrize("pause", [0, 1.5, 6])
def test_a_loop_stops_allocating(harness, sizes, pause):
    harness.allocations_of(sizes * 3, pause)
    assert harness.allocations_of(sizes * 5, pause) == 0


def test_a_lease_runs_out(harness):
    harness.allocations_of([LARGE] * 3)
    assert harness.pool.held_bytes == LARGE
    harness.now += block_pool.SHORTEST_LEASE_SECONDS + 1
    harness.pool.sweep()
    assert harness.pool.held_bytes == 0


def test_an_idle_pool_is_swept(harness, monkeypatch):
    monkeypatch.setattr(block_pool, "SWEEP_SECONDS", 0.001)
    before = set(threading.enumerate())
    harness.allocations_of([LARGE] * 3)
    (sweeper,) = set(threading.enumerate()) - before
    harness.now += 100
    sweeper.join(30)
    assert (sweeper.is_alive(), harness.pool.held_bytes) == (False, 0)


@pytest.mark.parametrize("nbytes", [2**20, LARGE])
def test_a_block_goes_with_its_program(harness, nbytes):
    harness.take(nbytes, expects_reuse=True)
    assert harness.pool.held_bytes == nbytes
    del harness.program
    assert harness.pool.held_bytes == 0


def run_threads(count, work):
    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_a_lease_ends_with_its_thread(harness):
    barrier, taken = threading.Barrier(6), []

    def work():
        memory = harness.take(LARGE, expects_reuse=True)
        taken.append(id(memory))
        barrier.wait()

    run_threads(6, work)
    assert len(set(taken)) == 6
    assert harness.pool.held_bytes == 0


def test_a_thread_for_each_request_stops_allocating(harness):
    for _ in range(8):
        run_threads(1, lambda: harness.take(LARGE, expects_reuse=True))
    assert harness.allocations == 2


def test_free_blocks_make_way_when_memory_runs_out():
    def allocate(size):
        if pool.held_bytes + size > SPARE_BYTES:
            raise MemoryError
        return Memory(size)

    pool = BlockPool(allocate)
    program = pool.new_user()
    pool.take((SPARE_BYTES // 2,), program)
    assert pool.take((SPARE_BYTES,), program).size == SPARE_BYTES
    with pytest.raises(MemoryError):
        pool.take((LARGE,), program)
