"""Divides a fused loop into stages, because a term that uses a reduction must wait for it."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from strida.kernel.lang.types import Type
from strida.kernel.lib import scalar
from strida.kernel.lib.reductions import Reduction
from strida.ops import traits
from strida.ops.computation import Computation

# A value that takes more instructions than this is cached for later stages, not recomputed.
CHEAP = 8


class Stage(NamedTuple):
    """One pass over the elements being reduced. A softmax has three: max, sum and divide."""

    reductions: tuple[int, ...]
    outputs: tuple[int, ...]  # Positions among the computation's outputs.
    cached: tuple[int, ...]  # Terms that it stores in scratch memory for a later stage.
    inputs: tuple[int, ...]
    then: tuple[int, ...]  # The terms with one value per row that can be computed after it.


@functools.lru_cache(4096)
def stages_of(computation: Computation) -> tuple[Stage, ...]:
    count = len(computation.inputs)
    terms = dict(enumerate(computation.terms, count))
    ready = [0] * count  # The first stage that can use each value.
    for term in computation.terms:
        ready.append(max(ready[n] for n in term.operands) + (term.op in traits.REDUCTION))
    reductions = [n for n, term in terms.items() if term.op in traits.REDUCTION]
    unreduced = {place: n for place, n in enumerate(computation.outputs) if not terms[n].is_reduced}
    total = max(
        [ready[n] for n in reductions] + [ready[n] + 1 for n in unreduced.values()], default=1
    )

    cached: set[int] = set()

    def inputs_of(wanted: Iterable[int], stage: int) -> tuple[int, ...]:
        """The inputs that these terms need. Costly terms of earlier stages go into `cached`."""
        seen, waiting = set(), list(wanted)
        while waiting:
            if (n := waiting.pop()) in seen:
                continue
            seen.add(n)
            if n >= count and not terms[n].is_reduced:
                if ready[n] < stage and scalar.COSTS.get(terms[n].op, 1) > CHEAP:
                    cached.add(n)
                else:
                    waiting += terms[n].operands
        return tuple(sorted(n for n in seen if n < count))

    stages = []  # The last comes first, so that a stage knows what later ones want it to keep.
    for stage in reversed(range(total)):
        ending = tuple(n for n in reductions if ready[n] == stage + 1)
        places = tuple(place for place, n in unreduced.items() if ready[n] == stage)
        waits = tuple(sorted(n for n in cached if ready[n] == stage))
        wanted = [
            *(terms[n].operands[0] for n in ending),
            *map(unreduced.__getitem__, places),
            *waits,
        ]
        then = tuple(n for n, term in terms.items() if term.is_reduced and ready[n] == stage + 1)
        stages.append(Stage(ending, places, waits, inputs_of(wanted, stage), then))
    return tuple(reversed(stages))


def reduction_of(computation: Computation, number: int) -> Reduction:
    term = computation.terms[number - len(computation.inputs)]
    return Reduction(term.op, Type.of(term.dtype).computed)
