"""The CPU's table from operator to planner.

A planner's module is imported on first use, so a program that only pools loads no convolution.
"""

import functools
import importlib
from typing import TYPE_CHECKING

from strida.ops import traits

if TYPE_CHECKING:
    from strida.kernel.lang.calling import Kernel

# A module in this package, and the planner in it. Its `CHOICES`, if it has any, are for tuning.
PLANNERS = {
    **dict.fromkeys(traits.POOLING, "pooling.forward:plan"),
    **dict.fromkeys(traits.POOLING_GRADIENT, "pooling.backward.kernel:plan"),
    "attention": "attention.schedules:plan",
    "check_labels": "labels:plan",
    "check_lengths": "labels:plan",
    "conv": "conv.schedules:plan",
    "conv_integer": "integer.schedules:plan_conv",
    "conv_weight_grad": "conv.weight_gradient.schedules:plan",
    "dot_product_attention_grad": "attention.gradient:plan",
    "erf": "loops.erf:plan",
    "extent": "extents:plan",
    "filter": "filtering.plans:plan",
    "gather": "loops.gather:plan",
    "linear": "conv.schedules:plan_linear",
    "lookup": "loops.lookup:plan",
    "loop_fusion": "loops.fused:plan",
    "matmul": "gemm.matmul:plan",
    "matmul_dequantized": "narrow.gemm:plan_dequantized",
    "matmul_integer": "integer.schedules:plan_matmul",
    "matmul_rounded": "narrow.rounded:plan",
    "matmul_widened": "narrow.gemm:plan_widened",
    "max_unpool": "pooling.unpool:plan",
    "median_pool": "pooling.sorting.plans:plan",
    "median_pool_grad": "pooling.sorting.gradient:plan",
    "mode_pool": "pooling.sorting.plans:plan",
    "packed_matmul": "conv.schedules:plan_packed",
    "scatter": "loops.gather:plan_scatter",
    "scatter_add": "loops.gather:plan_scatter_add",
}


@functools.cache
def kernel_for(operator: str) -> "Kernel":
    from strida.kernel.lang.calling import Kernel

    path, _, planner = PLANNERS[operator].partition(":")
    module = importlib.import_module(f"strida.backends.cpu.{path}")
    return Kernel(getattr(module, planner), getattr(module, "CHOICES", ()))
