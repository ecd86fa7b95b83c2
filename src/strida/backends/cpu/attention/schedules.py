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
) -> list[Launch]:
    """Lowering gives the queries and the result dense rows."""
    (q, k, v, *_), (y,) = inputs, outputs
    assert all(x.shape[-1] < 2 or x.strides[-1] == 1 for x in (q, y))
    heads = Heads.of([*inputs, y], attention)
    return few_queries.plan(target, heads, k, v) or blocks.plan(target, heads, k, v)
