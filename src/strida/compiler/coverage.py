"""Which operators a program runs without a host step."""

from strida.compiler.fusion.loops import ELEMENTWISE
from strida.compiler.lowering.layout import VIEWS
from strida.compiler.lowering.nodes import ASSEMBLED
from strida.compiler.passes.primitives import RULES
from strida.core.device import Device

# What is rewritten into loops, copies and products, or into nothing at all.
_LOWERED = frozenset([*ELEMENTWISE, *RULES, *VIEWS, *ASSEMBLED, "positions"])


def compiles(operator: str, device: Device) -> bool:
    """For real numbers."""
    return device.has_kernel("loop_fusion" if operator in _LOWERED else operator)
