"""Small expressions that the rules share."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from strida.compiler.ir import Builder, Value, number
from strida.core import dtypes
from strida.core.dtypes import INT64
from strida.core.spec import Spec

INT32 = np.dtype("int32")

# rule(builder, result's spec, attributes, *inputs) gives a value that is then cast and reshaped to
# the spec, or None to keep the node.
Expander: TypeAlias = Callable[..., Value | None]


def filled(b: Builder, value: float, spec: Spec) -> Value:
    return b.broadcast(number(value, spec.dtype), spec.shape)


def widened(b: Builder, x: Value) -> Value:
    """x in the type that sums of it are taken in."""
    return b.cast(x, dtypes.accumulator(x.dtype))


def index_type(count: int) -> dtypes.DType:
    """The narrowest type that kernels count this far in."""
    return INT32 if count < 2**31 else INT64
