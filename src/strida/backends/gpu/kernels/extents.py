"""The kernel of `extent`, which stores one of its sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, thread
from strida.backends.gpu.target import GpuTarget
from strida.core.dims import Real
from strida.core.dims.expressions import apply
from strida.core.dtypes import DType
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import when
from strida.kernel.lang.types import FLOAT32, FLOAT64, INT32, Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib import scalar
from strida.ops.attributes import ExtentValue


class Config(NamedTuple):
    dtype: DType
    is_real: bool  # Then the size holds the bits of a float64.


def plan(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], extent: ExtentValue
) -> list[Launch]:
    is_real = isinstance(extent.value, float | Real)
    size: Any = apply("bits", extent.value) if is_real else extent.value
    return [Launch(generate, Config(extent.dtype, is_real), {"value": size}, 1)]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    result = Type.of(config.dtype)
    if not config.is_real:
        value = arguments.size("value")
    elif result.computed == FLOAT32:
        value = arguments.size("value/float32").to(INT32).bits_as(FLOAT32)
    else:
        value = arguments.size("value").bits_as(FLOAT64)
    with when(thread() == 0):
        arguments.buffer(0, result).store(scalar.converted(value, config.dtype).to(result))
