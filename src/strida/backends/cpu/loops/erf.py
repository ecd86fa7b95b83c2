"""The planner of an eager `erf`, which NumPy lacks. It is a fused loop of that one operator."""

from collections.abc import Sequence

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.loops import fused
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.ops.attributes import NoAttributes
from strida.ops.computation import Computation, LoopFusion, Term


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: NoAttributes
) -> list[Launch]:
    (x,), (y,) = inputs, outputs
    terms = (Term("astype", (0,), y.dtype), Term("erf", (1,), y.dtype))
    loop = LoopFusion(Computation((x.dtype,), terms, (2,)), x.shape)
    return fused.plan(target, inputs, outputs, loop)
