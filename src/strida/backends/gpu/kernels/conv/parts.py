"""A weight gradient has few results and a long sum, so the pixels are cut into parts."""

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import own_index
from strida.backends.gpu.kernels.conv.layer import Layer
from strida.backends.gpu.kernels.gemm.slices import DEPTH
from strida.core.dims import smaller
from strida.core.rounding import ceil_div, round_up
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, minimum

SHORTEST_PART = 256
LONGEST_PART = 8192  # A longer plain sum would lose digits.
X, DY, DW, WORKSPACE = range(4)


def most_parts(layer: Layer) -> int:
    return ceil_div(layer.pixels, SHORTEST_PART)


def part_sizes(layer: Layer, wanted: int) -> dict[str, int]:
    """Each part fills a dense dw of its own."""
    length = ceil_div(layer.pixels, smaller(wanted, most_parts(layer)))
    length = round_up(smaller(length, LONGEST_PART), DEPTH)
    sizes = {"pixels": layer.pixels, "part": length, "parts": ceil_div(layer.pixels, length)}
    size = layer.w.spec.size
    return sizes | {f"part stride {DW}": size, "workspace": sizes["parts"] * size}


def pixels_of(arguments: GpuArguments, part: Expr) -> tuple[Expr, Expr]:
    first = part * arguments.size("part")
    return first, minimum(first + arguments.size("part"), arguments.size("pixels"))


def with_sum_of_parts(first: Launch, dw: Strided) -> list[Launch]:
    """If there are several parts, they go to the workspace, and a second launch adds them up."""
    if (parts := first.sizes["parts"]) == 1:
        return [first]
    sizes, nbytes = {"threads": dw.spec.size, "parts": parts}, parts * dw.spec.nbytes
    largest = first.sizes["workspace"]
    second = launch_of(generate, Type.of(dw.dtype), sizes, dw.spec.size, [dw], largest)
    return [
        first._replace(buffers=((X, 0), (DY, 0), (WORKSPACE, 0)), workspace_bytes=nbytes),
        second._replace(buffers=((WORKSPACE, 0), (DW, 0)), workspace_bytes=nbytes),
    ]


def generate(target: None, type: Type, arguments: GpuArguments, block: Expr) -> None:
    index, total = own_index(arguments, block), Variable(constant(0, type))
    with loop(0, arguments.size("parts")) as part:
        total.set(total.get() + arguments.buffer(0, type)[part * arguments.size("threads") + index])
    arguments.buffer(1, type)[index] = total.get()
