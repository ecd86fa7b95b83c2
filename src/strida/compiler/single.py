"""Eager kernels, which are programs of one node."""

from collections.abc import Sequence

from strida.compiler.lowering.assembly import program_of_kernel
from strida.core.device import AnyArray, Device, Run
from strida.core.memo import memoized
from strida.core.spec import Strided
from strida.ops.attributes import Attributes
from strida.ops.computation import Computation, LoopFusion, Term
from strida.runtime.executable import Executable


def compile_kernel(
    device: Device,
    op: str,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Attributes,
) -> Run:
    """A function of a tuple with the inputs and then the outputs, which it fills."""
    return Executable(program_of_kernel(op, inputs, outputs, attributes, device), device).run_into


def copy_into(device: Device, destination: AnyArray, source: AnyArray) -> None:
    """The source is broadcast and converted to fit. The two must not overlap."""
    if device.is_host:
        destination[...] = source
    elif 0 not in destination.shape:
        _copier(device, source.strided, destination.strided)((source, destination))


@memoized(1024)
def _copier(device: Device, source: Strided, destination: Strided) -> Run:
    computation = Computation((source.dtype,), (Term("astype", (0,), destination.dtype),), (1,))
    loop = LoopFusion(computation, destination.shape)
    return compile_kernel(device, "loop_fusion", [source], [destination], loop)
