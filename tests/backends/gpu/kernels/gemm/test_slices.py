"""How often the main loops use what they load, counted in the generated code."""

from collections import Counter

import strida as sd
from strida.backends.gpu.codegen.calling import build_kernel
from strida.backends.gpu.kernels.conv import schedules
from strida.backends.gpu.kernels.gemm import matmul
from strida.core.spec import Spec, Strided
from strida.ops.attributes import NO_ATTRIBUTES
from strida.ops.convolution import Convolution
from tests.support.gpus import LARGE_GPU


def work_of_main_loop(launch):
    """A thread's multiply-adds, and the elements that it loads from each kind of memory."""
    (kernel,) = build_kernel(launch).module.procedures.values()
    main = next(each for each in kernel.body if each.op == "loop")
    work = Counter()
    for statement in main.bodies[0]:
        source = statement
        while source.operands and statement.op == "load":
            source = source.operands[0]
        work[source.op] += statement.type.lanes
    return work["multiply_add"], work["buffer"], work["shared"]


def resnet50_layers():
    """Inputs, outputs, window, stride and the side of x."""
    yield from [(3, 64, 7, 2, 224), (64, 64, 1, 1, 56)]
    for width, side in [(64, 56), (128, 28), (256, 14), (512, 7)]:
        yield from [(4 * width, width, 1, 1, side), (width, 4 * width, 1, 1, side)]
        yield width, width, 3, 1, side
        if width > 64:
            yield from [(2 * width, width, 1, 1, 2 * side), (width, width, 3, 2, 2 * side)]
            yield 2 * width, 4 * width, 1, 2, 2 * side


def test_resnet50_at_batch_32_and_a_large_product_reuse_what_they_load():
    def dense(*shape, order=(0, 2, 3, 1)):
        return Strided.dense(Spec(shape, sd.float32), order)

    square = dense(1024, 1024, order=(0, 1))
    launches = matmul.plan(LARGE_GPU, [square, square], [square], NO_ATTRIBUTES)
    for inputs, outputs, window, stride, side in resnet50_layers():
        x, w = dense(32, inputs, side, side), dense(outputs, inputs, window, window)
        options = Convolution((stride,) * 2, ((window // 2,) * 2,) * 2, (1, 1))
        y = dense(32, outputs, side // stride, side // stride)
        launches += schedules.plan(LARGE_GPU, [x, w], [y], options)[1:]  # The first packs.
    for launch in launches:
        multiply_adds, from_global, from_shared = work_of_main_loop(launch)
        assert multiply_adds >= 32 * from_global > 0 and multiply_adds >= 4 * from_shared > 0
