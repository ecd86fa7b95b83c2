"""The GPUs' table from operator to kernel."""

from strida.backends.gpu.kernels import (
    convolution,
    gather,
    gemm,
    labels,
    loops,
    matmul,
    pooling,
    pooling_gradient,
    sorting,
    unpool,
)
from strida.kernel.lang.calling import Kernel
from strida.ops import traits

KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(traits.POOLING, Kernel(pooling.plan)),
    **dict.fromkeys(traits.POOLING_GRADIENT, Kernel(pooling_gradient.plan)),
    "check_labels": Kernel(labels.plan),
    "check_lengths": Kernel(labels.plan),
    "conv": Kernel(convolution.plan, gemm.CHOICES),
    "conv_weight_grad": Kernel(convolution.plan_weight_gradient, gemm.CHOICES),
    "gather": Kernel(gather.plan),
    "loop_fusion": Kernel(loops.plan),
    "matmul": Kernel(matmul.plan, gemm.CHOICES),
    "max_unpool": Kernel(unpool.plan),
    "max_unpool_grad": Kernel(unpool.plan_gradient),
    "median_pool": Kernel(sorting.plan),
    "median_pool_grad": Kernel(sorting.plan),
    "mode_pool": Kernel(sorting.plan),
    "scatter": Kernel(gather.plan_scatter),
    "scatter_add": Kernel(gather.plan_scatter_add),
}
