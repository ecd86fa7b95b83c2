"""Keeps a worker from waking up on the caller's core.

After a pause, Linux on a virtual machine often wakes a thread on the core of the one that woke it,
though another is idle. The two then share that core for milliseconds, and a whole program runs at
the speed of one thread. So a worker goes to sleep with the caller's core taken out of its affinity
mask, and puts it back as soon as it is awake.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from strida.kernel.lang.control import when
from strida.kernel.lang.memory import Pointer, Variable, local_array
from strida.kernel.lang.types import INT32, INT64
from strida.kernel.lang.values import Expr, any_lane, constant
from strida.runtime.services import Service, call

MASK = INT64.vector(16)  # As `cpu_set_t`, for 1,024 cores.


def current_core(services: Pointer) -> Expr:
    """-1 on a system that does not tell."""
    core = Variable(-1)
    with when(services[Service.CURRENT_CORE] != 0):
        core.set(call(services, Service.CURRENT_CORE, INT32).to(INT64))
    return core.get()


@contextmanager
def away_from(core: Expr, services: Pointer) -> Iterator[None]:
    """The calling thread may not use this core meanwhile, if it has another."""
    usual, narrowed, present = (local_array(MASK) for _ in range(3))

    def succeeds(service: Service, mask: Pointer) -> Expr:
        return call(services, service, INT32, constant(0, INT32), MASK.bytes, mask.address) == 0

    is_narrowed = Variable(False)
    with when((core >= 0) & (core < MASK.bytes * 8)), when(succeeds(Service.GET_AFFINITY, usual)):
        narrowed.store(usual.load(MASK.lanes))
        narrowed[core >> 6] &= ~(constant(1) << (core & 63))
        is_narrowed.set(succeeds(Service.SET_AFFINITY, narrowed))
    yield
    with when(is_narrowed.get()), when(succeeds(Service.GET_AFFINITY, present)):
        # If someone else has set the mask since, theirs stays.
        with when(~any_lane(present.load(MASK.lanes) != narrowed.load(MASK.lanes))):
            succeeds(Service.SET_AFFINITY, usual)
