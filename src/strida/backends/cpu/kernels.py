"""The CPU's table from operator to kernel."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from strida.backends.cpu import unpool
from strida.backends.cpu.target import Target
from strida.backends.cpu.window import backward, forward
from strida.core.spec import Strided
from strida.kernel.calling import Launch
from strida.ops.pooling import FAMILY as POOLING

# plan(target, inputs, outputs, attributes) picks kernels and works out their sizes.
Planner: TypeAlias = Callable[[Target, Sequence[Strided], Sequence[Strided], Any], list[Launch]]

PLANNERS: dict[str, Planner] = {
    **dict.fromkeys(POOLING, forward.plan),
    **{f"{name}_grad": backward.plan for name in POOLING},
    "max_unpool": unpool.plan,
}
