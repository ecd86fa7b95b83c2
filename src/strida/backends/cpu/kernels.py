"""The CPU's table from operator to kernel."""

from collections.abc import Sequence

from strida.backends.cpu import attention, labels
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.conv import schedules as convolution
from strida.backends.cpu.conv.weight_gradient import schedules as weight_gradient
from strida.backends.cpu.gemm import matmul
from strida.backends.cpu.loops import fused, gather
from strida.backends.cpu.pooling import forward, unpool
from strida.backends.cpu.pooling.backward import kernel as backward
from strida.backends.cpu.pooling.sorting import gradient as median_gradient
from strida.backends.cpu.pooling.sorting import plans as sorting
from strida.core.spec import Strided
from strida.kernel.lang.calling import Kernel, Launch
from strida.ops import traits
from strida.ops.attributes import NoAttributes
from strida.ops.computation import Computation, LoopFusion, Term


def _plan_erf(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: NoAttributes
) -> list[Launch]:
    (x,), (y,) = inputs, outputs
    terms = (Term("astype", (0,), y.dtype), Term("erf", (1,), y.dtype))
    return fused.plan(
        target, inputs, outputs, LoopFusion(Computation((x.dtype,), terms, (2,)), x.shape)
    )


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(traits.POOLING, Kernel(forward.plan, forward.CHOICES)),
    **dict.fromkeys(traits.POOLING_GRADIENT, Kernel(backward.plan, backward.CHOICES)),
    "attention": Kernel(attention.plan),
    "check_labels": Kernel(labels.plan),
    "check_lengths": Kernel(labels.plan),
    "conv": Kernel(convolution.plan, convolution.CHOICES),
    "conv_weight_grad": Kernel(weight_gradient.plan, weight_gradient.CHOICES),
    "erf": Kernel(_plan_erf),
    "gather": Kernel(gather.plan),
    "linear": Kernel(convolution.plan_linear, convolution.CHOICES),
    "loop_fusion": Kernel(fused.plan, fused.CHOICES),
    "matmul": Kernel(matmul.plan, matmul.CHOICES),
    "max_unpool": Kernel(unpool.plan),
    "median_pool": Kernel(sorting.plan),
    "median_pool_grad": Kernel(median_gradient.plan),
    "mode_pool": Kernel(sorting.plan),
    "scatter_add": Kernel(gather.plan_scatter),
}
