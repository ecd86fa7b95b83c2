"""The GPUs' table from operator to kernel."""

from strida.backends.gpu.kernels import (
    attention,
    extents,
    gather,
    labels,
    loops,
    pooling,
    pooling_gradient,
    sorting,
    unpool,
)
from strida.backends.gpu.kernels.conv import schedules as conv
from strida.backends.gpu.kernels.gemm import dequantized, matmul, tile
from strida.kernel.lang.calling import Kernel
from strida.ops import traits

KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(traits.POOLING, Kernel(pooling.plan)),
    **dict.fromkeys(traits.POOLING_GRADIENT, Kernel(pooling_gradient.plan)),
    "attention": Kernel(attention.plan),
    "check_labels": Kernel(labels.plan),
    "check_lengths": Kernel(labels.plan),
    "conv": Kernel(conv.plan, tile.CHOICES),
    "conv_weight_grad": Kernel(conv.plan_weight_gradient, tile.CHOICES),
    "extent": Kernel(extents.plan),
    "gather": Kernel(gather.plan),
    "loop_fusion": Kernel(loops.plan),
    "matmul": Kernel(matmul.plan, tile.CHOICES),
    "matmul_dequantized": Kernel(dequantized.plan, tile.CHOICES),
    "matmul_integer": Kernel(matmul.plan_integer, tile.CHOICES),
    "matmul_widened": Kernel(matmul.plan, tile.CHOICES),
    "max_unpool": Kernel(unpool.plan),
    "max_unpool_grad": Kernel(unpool.plan_gradient),
    "median_pool": Kernel(sorting.plan),
    "median_pool_grad": Kernel(sorting.plan),
    "mode_pool": Kernel(sorting.plan),
    "scatter": Kernel(gather.plan_scatter),
    "scatter_add": Kernel(gather.plan_scatter_add),
}
