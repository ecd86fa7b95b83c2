"""The kernel of `check_labels` and `check_lengths`."""

from collections.abc import Sequence

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import own_index
from strida.backends.gpu.target import GpuTarget
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import when
from strida.kernel.lang.types import INT64
from strida.kernel.lang.values import Expr
from strida.ops.attributes import UpperBound


def plan(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: UpperBound
) -> list[Launch]:
    (labels,), classes = inputs, attributes.bound
    sizes = {"threads": labels.shape[0], "stride": labels.strides[0], "classes": classes}
    return [launch_of(generate, (), sizes, labels.shape[0], inputs)]


def generate(target: None, config: tuple[()], arguments: GpuArguments, block: Expr) -> None:
    n = own_index(arguments, block)
    label = arguments.buffer(0, INT64)[n * arguments.size("stride")]
    with when((label < 0) | (label >= arguments.size("classes").to(INT64))):
        arguments.report_fault()
    arguments.buffer(1, INT64)[n] = label
