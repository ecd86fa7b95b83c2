"""The native half of the thread pool, which is itself written in the kernel language.

Each thread starts with a run of consecutive chunks, so that it streams through memory and meets
the same data on the next call. A thread that runs out takes chunks from the far end of another's
run. The caller takes part, and waits for the chunks rather than for the workers, so a worker that
the system does not schedule delays nobody unless it holds a chunk.
"""

import enum
from collections.abc import Callable

from strida.core.rounding import CACHE_LINE
from strida.kernel.lang import calling
from strida.kernel.lang.control import (
    address_of,
    call_at,
    define,
    finish,
    forever,
    leave,
    loop,
    otherwise,
    subroutine,
    when,
)
from strida.kernel.lang.memory import Pointer, Variable, local_array, pause
from strida.kernel.lang.tree import Module
from strida.kernel.lang.types import ADDRESS, INT32, INT64, UINT8, VOID, Type
from strida.kernel.lang.values import Expr, Index, constant, minimum, where

MOST_THREADS = 256
MOST_CHUNKS = 2**31 - 1  # A run's two ends share one word.
MOST_BUFFERS = 256  # For one launch.
# Statuses below zero are the runtime's own.
OUT_OF_MEMORY = -1
STATUS_BITS = 8  # Above them, a program gives the position of the launch that failed.
MOST_KEPT_SCRATCH = 8 * 2**20  # For each thread.
# About 0.1 ms, which bridges the Python code between two calls. Waking a sleeper takes far longer
# than a small kernel.
SPINS = 4000
SPINS_PER_YIELD = 200
# Added to PoolWord.UNFINISHED by a caller that goes to sleep.
CALLER_ASLEEP = 1 << 40

# Functions of the interpreter's process. All but the first three run without the GIL.
SERVICES = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyLong_FromLongLong",
    "PyMem_RawMalloc",
    "PyMem_RawFree",
    "PyThread_start_new_thread",
    "PyThread_allocate_lock",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
    "sched_yield",
)


class PoolWord(enum.IntEnum):
    """Positions in the pool's table of words. What threads fight over has lines to itself."""

    THREADS = 0
    SERVICES = 1
    DEPUTY = 13  # If not zero, the address of a pool that takes this one's work for now.
    # In a pool that borrows OpenMP's threads: `GOMP_parallel` and `omp_get_thread_num`.
    OPENMP_RUN = 14
    OPENMP_NUMBER = 15
    BUSY = 16  # From here on, a pool that has not started is all zeros.
    STARTED = 17
    JOB_NUMBER = 32
    LAUNCH = 33
    BUFFERS = 34
    TEAM = 35
    UNFINISHED = 48
    STATUS = 49
    SEATS = 64


class SeatWord(enum.IntEnum):
    """Each thread's words. Seat 0 is the caller's."""

    RUN = 0  # The next chunk in the low half, and the end of the run in the high half.
    ASLEEP = 1
    LOCK = 2
    NUMBER = 3
    SCRATCH = 4  # Its address, and in the next word its size.
    WORDS = 16


class LaunchWord(enum.IntEnum):
    KERNEL = 0
    CHUNKS = 1
    SCRATCH_BYTES = 2
    SIZES = 3
    BUFFERS = 4  # The address of the pairs in `Launch.buffers`.
    BUFFER_COUNT = 5  # Negative if it has none.
    WORDS = 6


class ProgramWord(enum.IntEnum):
    POOL = 0
    LAUNCH_COUNT = 1
    LAUNCHES = 2


POOL_WORDS = PoolWord.SEATS + MOST_THREADS * SeatWord.WORDS


def build(symbol: str) -> tuple[Module, list[str]]:
    return define(symbol, (ADDRESS, ADDRESS), _run_on_arrays), []


def _run_on_arrays(table: Expr, arrays: Expr) -> Expr:
    """A built-in method of a program's table, which takes a tuple of NumPy arrays.

    Going through ctypes, and getting the arrays' addresses in Python, would take longer than a
    small kernel does.
    """
    program = _words(_first_field(table, ADDRESS))
    pool = _words(program[ProgramWord.POOL])
    thread_state = _service(pool, "PyEval_SaveThread", ADDRESS)
    status = _run_program(program.address, arrays)
    _service(pool, "PyEval_RestoreThread", VOID, thread_state)
    return _service(pool, "PyLong_FromLongLong", ADDRESS, status)


def _first_field(python_object: Expr, type: Type) -> Expr:
    """A tuple's length or an array's data, which both follow the header of every object."""
    return (Pointer(python_object, UINT8) + object.__basicsize__).to(type).load()


@subroutine
def _run_program(address: Expr, arrays: Expr) -> Expr:
    program, buffers = _words(address), local_array(INT64.vector(MOST_BUFFERS))
    own = program[ProgramWord.POOL]
    deputy = (_words(own) + PoolWord.DEPUTY).atomic_load()
    pool = _words(where(deputy != 0, deputy, own))
    with loop(0, program[ProgramWord.LAUNCH_COUNT]) as position:
        launch = program + ProgramWord.LAUNCHES + position * LaunchWord.WORDS
        _find_buffers(launch, arrays, buffers)
        status = _run_launch(pool, launch, buffers.address)
        with when(status != 0):
            finish(where(status < 0, status, position << STATUS_BITS | status))
    return constant(0)


def _find_buffers(launch: Pointer, arrays: Expr, buffers: Pointer) -> None:
    """The caller holds the tuple and its arrays, so they can be read without the GIL."""
    items = (Pointer(arrays, UINT8) + tuple.__basicsize__).to(ADDRESS)
    pairs, count = _words(launch[LaunchWord.BUFFERS]), launch[LaunchWord.BUFFER_COUNT]
    with when(count < 0), loop(0, minimum(_first_field(arrays, INT64), MOST_BUFFERS)) as n:
        buffers[n] = _first_field(items[n], INT64)
    with loop(0, count) as n:
        array, buffers[n] = pairs[2 * n], pairs[2 * n + 1]
        with when(array != calling.NO_ARRAY):
            buffers[n] += _first_field(items[array], INT64)


def _run_launch(pool: Pointer, launch: Pointer, buffers: Expr) -> Expr:
    team = minimum(pool[PoolWord.THREADS], launch[LaunchWord.CHUNKS])
    status, has_pool = Variable(0), Variable(False)
    with when((team > 1) | (launch[LaunchWord.SCRATCH_BYTES] > 0)):
        # Callers that find the pool taken are already running side by side.
        has_pool.set((pool + PoolWord.BUSY).atomic_swap(1) == 0)
    with when(has_pool.get() & (team > 1)):
        with when(pool[PoolWord.OPENMP_RUN] != 0):
            _run_on_openmp(pool, launch, buffers, team)
        with otherwise():
            _run_together(pool, launch, buffers, _start_workers(pool, team))
        status.set(pool[PoolWord.STATUS])
    with otherwise():
        own = local_array(INT64.vector(2))
        own.store(constant(0, INT64.vector(2)))
        kept = where(has_pool.get(), (_seat(pool, 0) + SeatWord.SCRATCH).address, own.address)
        job = _Job(pool, launch, buffers, _words(kept))
        status.set(job.run(0, launch[LaunchWord.CHUNKS]))
        job.close(where(has_pool.get(), MOST_KEPT_SCRATCH, 0))
    with when(has_pool.get()):
        (pool + PoolWord.BUSY).atomic_swap(0)
    return status.get()


def _start_workers(pool: Pointer, team: Expr) -> Expr:
    """Returns the size of the team, which is smaller if the system has no more threads."""
    with loop(pool[PoolWord.STARTED], team) as number:
        seat = _seat(pool, number)
        seat[SeatWord.NUMBER] = number
        lock = _service(pool, "PyThread_allocate_lock", INT64)
        seat[SeatWord.LOCK] = lock
        # Threads are started in order, so after a failure the later seats stay empty too.
        with when((lock != 0) & (pool[PoolWord.STARTED] == number)):
            _sleep(pool, seat)  # A new lock is free: taking it makes the next attempt wait.
            pool[PoolWord.STARTED] = number + 1
            with when(number > 0):
                worker = address_of(_worker, [ADDRESS])
                thread = _service(pool, "PyThread_start_new_thread", INT32, worker, seat.address)
                pool[PoolWord.STARTED] = where(thread == -1, number, number + 1)
    return minimum(team, pool[PoolWord.STARTED])


def _deal(pool: Pointer, launch: Pointer, buffers: Expr, team: Expr) -> None:
    chunks = launch[LaunchWord.CHUNKS]
    pool[PoolWord.LAUNCH], pool[PoolWord.BUFFERS] = launch.address.to(INT64), buffers.to(INT64)
    pool[PoolWord.TEAM], pool[PoolWord.UNFINISHED], pool[PoolWord.STATUS] = team, chunks, 0
    with loop(0, team) as number:
        first, end = chunks * number // team, chunks * (number + 1) // team
        (_seat(pool, number) + SeatWord.RUN).atomic_swap(end << 32 | first)


def _run_on_openmp(pool: Pointer, launch: Pointer, buffers: Expr, team: Expr) -> None:
    _deal(pool, launch, buffers, team)
    run, member = pool[PoolWord.OPENMP_RUN].to(ADDRESS), address_of(_openmp_member, [ADDRESS])
    call_at(run, VOID, member, pool.address, team.to(INT32), constant(0, INT32))


def _openmp_member(address: Expr) -> None:
    number = call_at(_words(address)[PoolWord.OPENMP_NUMBER].to(ADDRESS), INT32)
    _take_part(address, number.to(INT64))


def _run_together(pool: Pointer, launch: Pointer, buffers: Expr, team: Expr) -> None:
    with when(team == 0):
        (pool + PoolWord.BUSY).atomic_swap(0)
        finish(OUT_OF_MEMORY)
    _deal(pool, launch, buffers, team)
    (pool + PoolWord.JOB_NUMBER).atomic_add(1)
    with loop(1, team) as number:
        with when((_seat(pool, number) + SeatWord.ASLEEP).atomic_swap(0) == 1):
            _wake(pool, _seat(pool, number))
    _take_part(pool.address, 0)
    unfinished = pool + PoolWord.UNFINISHED
    with when(~_spin_until(pool, lambda: unfinished.atomic_load() == 0)):
        with when(unfinished.atomic_add(CALLER_ASLEEP) != 0):
            _sleep(pool, _seat(pool, 0))  # Which frees this core for the thread that is late.


def _worker(address: Expr) -> None:
    seat = _words(address)
    number = seat[SeatWord.NUMBER]
    pool = seat + (-PoolWord.SEATS - number * SeatWord.WORDS)
    job_number, asleep = pool + PoolWord.JOB_NUMBER, seat + SeatWord.ASLEEP
    with forever():
        seen = job_number.atomic_load()
        _take_part(pool.address, number)

        def is_wanted() -> Expr:
            return (job_number.atomic_load() != seen) & (
                number < (pool + PoolWord.TEAM).atomic_load()
            )

        with when(~_spin_until(pool, is_wanted)):
            asleep.atomic_swap(1)
            # A job may have come just before the flag was set. Whoever clears the flag decides:
            # a caller that does so also releases the lock, which must then be taken.
            stays_up = Variable(False)
            with when(is_wanted()):
                stays_up.set(asleep.atomic_swap(0) == 1)
            with when(~stays_up.get()):
                _sleep(pool, seat)


@subroutine
def _take_part(address: Expr, number: Expr) -> None:
    pool = _words(address)
    chunk = Variable(_claim(address, number))
    with when(chunk.get() < 0):
        finish()
    # The job cannot end while this thread holds a chunk, so only now is it safe to read.
    launch, buffers = _words(pool[PoolWord.LAUNCH]), pool[PoolWord.BUFFERS].to(ADDRESS)
    job = _Job(pool, launch, buffers, _seat(pool, number) + SeatWord.SCRATCH)
    done = Variable(0)
    with forever():
        status = job.run(chunk.get(), chunk.get() + 1)
        with when(status != 0):
            (pool + PoolWord.STATUS).atomic_swap(status)
        done.set(done.get() + 1)
        chunk.set(_claim(address, number))
        with when(chunk.get() < 0):
            leave()
    job.close(MOST_KEPT_SCRATCH)
    with when((pool + PoolWord.UNFINISHED).atomic_add(-done.get()) == CALLER_ASLEEP + done.get()):
        _wake(pool, _seat(pool, 0))


@subroutine
def _claim(address: Expr, number: Expr) -> Expr:
    """A chunk that is now this thread's to do, or -1."""
    pool = _words(address)
    team = (pool + PoolWord.TEAM).atomic_load()
    with loop(number, number + team) as turn:
        owner = where(turn < team, turn, turn - team)
        run = _seat(pool, owner) + SeatWord.RUN
        with forever():
            old = run.atomic_load()
            first, end = old & 0xFFFFFFFF, old >> 32
            with when(first >= end):
                leave()
            new = where(owner == number, old + 1, old - (1 << 32))
            with when(run.atomic_replace(old, new) == old):
                finish(where(owner == number, first, end - 1))
    return constant(-1)


class _Job:
    """One thread's arguments for one launch, with scratch memory of its own."""

    def __init__(self, pool: Pointer, launch: Pointer, buffers: Expr, kept: Pointer) -> None:
        """`kept` has the address and the size of the scratch memory from earlier launches."""
        self.pool, self.kept = pool, kept
        self.kernel = launch[LaunchWord.KERNEL].to(ADDRESS)
        scratch_bytes = launch[LaunchWord.SCRATCH_BYTES]
        with when(scratch_bytes > kept[1]):
            self.close(0)
            kept[0] = _service(pool, "PyMem_RawMalloc", INT64, scratch_bytes + CACHE_LINE)
            kept[1] = where(kept[0] != 0, scratch_bytes, 0)
        self.is_ready = scratch_bytes <= kept[1]
        self.arguments = local_array(INT64.vector(calling.ARGUMENT_COUNT))
        self.arguments[calling.SCRATCH] = (kept[0] + CACHE_LINE - 1) & -CACHE_LINE
        self.arguments[calling.SIZES] = launch[LaunchWord.SIZES]
        self.arguments[calling.BUFFERS] = buffers.to(INT64)

    def run(self, first_chunk: Index, last_chunk: Index) -> Expr:
        status = Variable(OUT_OF_MEMORY)
        with when(self.is_ready):
            status.set(call_at(self.kernel, INT64, self.arguments.address, first_chunk, last_chunk))
        return status.get()

    def close(self, most_kept: Index) -> None:
        with when(self.kept[1] > most_kept):
            _service(self.pool, "PyMem_RawFree", VOID, self.kept[0])
            self.kept[0] = self.kept[1] = 0


def _spin_until(pool: Pointer, condition: Callable[[], Expr]) -> Expr:
    """Whether the condition came true in time."""
    spins = Variable(0)
    with forever():
        with when(condition() | (spins.get() == SPINS)):
            leave()
        spins.set(spins.get() + 1)
        pause()
        # On a busy machine, the thread that this one waits for may be queued on the same core.
        with when(spins.get() % SPINS_PER_YIELD == 0):
            _service(pool, "sched_yield", INT32)
    return spins.get() < SPINS


def _words(address: Expr) -> Pointer:
    return Pointer(address.to(ADDRESS), INT64)


def _seat(pool: Pointer, number: Index) -> Pointer:
    return pool + PoolWord.SEATS + number * SeatWord.WORDS


def _service(pool: Pointer, name: str, result: Type, *arguments: Index) -> Expr:
    return call_at(pool[PoolWord.SERVICES + SERVICES.index(name)].to(ADDRESS), result, *arguments)


def _sleep(pool: Pointer, seat: Pointer) -> None:
    _service(pool, "PyThread_acquire_lock", INT32, seat[SeatWord.LOCK], constant(1, INT32))


def _wake(pool: Pointer, seat: Pointer) -> None:
    _service(pool, "PyThread_release_lock", VOID, seat[SeatWord.LOCK])
