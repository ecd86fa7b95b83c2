"""The GPUs' table from operator to kernel."""

from strida.backends.gpu import (
    convolution,
    gather,
    loops,
    matmul,
    pooling,
    pooling_gradient,
    unpool,
)
from strida.kernel.calling import Kernel
from strida.ops.pooling import FAMILY as POOLING

KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(POOLING, Kernel(pooling.plan)),
    **{f"{name}_grad": Kernel(pooling_gradient.plan) for name in POOLING},
    "conv": Kernel(convolution.plan),
    "gather": Kernel(gather.plan),
    "loop": Kernel(loops.plan),
    "matmul": Kernel(matmul.plan, matmul.CHOICES),
    "max_unpool": Kernel(unpool.plan),
    "max_unpool_grad": Kernel(unpool.plan_gradient),
    "scatter_add": Kernel(gather.plan_scatter),
}
