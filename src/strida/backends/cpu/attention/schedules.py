"""Chooses the schedule of a fused attention."""

from collections.abc import Sequence

from strida.backends.cpu.attention import blocks, few_queries
from strida.backends.cpu.attention.head import Heads
from strida.backends.cpu.codegen.target import Target
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.ops.attention import Attention


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], attention: Attention
) -> list[Launch] | None:
    (q, k, v, *_), (y,) = inputs, outputs
    if q.strides[-1] != 1 or y.strides[-1] != 1:
        return None
    heads = Heads.of([*inputs, y], attention)
    return few_queries.plan(target, heads, k, v) or blocks.plan(target, heads, k, v)
