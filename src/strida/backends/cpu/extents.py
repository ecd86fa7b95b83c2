"""The kernel of `extent`, which stores one of its sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.core.dims import Real
from strida.core.dims.expressions import apply
from strida.core.dtypes import DType
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.types import FLOAT64, Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib import scalar
from strida.ops.attributes import ExtentValue


class Config(NamedTuple):
    dtype: DType
    is_real: bool  # Then the size holds the bits of a float64.


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], extent: ExtentValue
) -> list[Launch]:
    is_real = isinstance(extent.value, float | Real)
    size: Any = apply("bits", extent.value) if is_real else extent.value
    return [Launch(generate, Config(extent.dtype, is_real), {"value": size}, 1)]


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    value, result = arguments.size("value"), Type.of(config.dtype)
    value = value.bits_as(FLOAT64) if config.is_real else value
    arguments.buffer(0, result).store(scalar.converted(value, config.dtype).to(result))
