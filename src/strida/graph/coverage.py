"""Which operators a program runs without a host step."""

from strida.core.device import Device
from strida.graph.fusion import ELEMENTWISE
from strida.graph.layout import VIEWS
from strida.graph.lowering import ASSEMBLED
from strida.graph.passes.primitives import RULES

# What is rewritten into loops, copies and products, or into nothing at all.
_LOWERED = frozenset([*ELEMENTWISE, *RULES, *VIEWS, *ASSEMBLED, "positions"])


def compiles(operator: str, device: Device) -> bool:
    """For real numbers."""
    return device.has_kernel("loop" if operator in _LOWERED else operator)
