"""Pooling as a PyTorch function, on PyTorch's memory and threads."""

from collections.abc import Callable

import torch
from torch.autograd.function import FunctionCtx

from strida.core import dtypes
from strida.core.spec import Spec
from strida.ops.pooling.attributes import Pooling
from strida.ops.pooling.operators import with_local_argmax
from strida.tensor.dispatch import emit
from strida.torch.sharing import as_array, as_torch, on_its_threads

CLASSES = (torch.Tensor, torch.nn.Parameter)
TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_plain(x: torch.Tensor) -> bool:
    """Whether it is a dense float tensor on the CPU, outside any PyTorch tracer or transform."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) not in CLASSES:
        return False
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    is_dense = x.layout == torch.strided and not x.is_nested and torch._C._has_storage(x)
    return bool(x.is_cpu and x.dtype in TYPES and is_dense and not x.is_neg())


def run(name: str, inputs: list[torch.Tensor], pooling: Pooling) -> list[torch.Tensor]:
    with on_its_threads():
        results = emit(name, list(map(as_array, inputs)), pooling)
    return list(map(as_torch, results if isinstance(results, tuple) else [results]))


class Pool(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: torch.Tensor,
        name: str,
        pooling: Pooling,
        original: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        pooling = with_local_argmax([Spec(tuple(x.shape), dtypes.FLOAT32)], pooling)
        y, *argmax = run(name, [x], pooling)
        ctx.save_for_backward(*([x, *argmax] if pooling.selects else []))
        ctx.shape_and_strides = x.shape, x.stride()
        ctx.name, ctx.original = f"{name}_grad", original
        ctx.pooling = pooling._replace(return_indices=False, input_shape=tuple(x.shape))
        return y

    @staticmethod
    def backward(ctx: FunctionCtx, dy: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        # An average's gradient needs only the shape of x, and its order in memory.
        saved = ctx.saved_tensors or [torch.empty_strided(*ctx.shape_and_strides, dtype=dy.dtype)]
        is_tracked = torch.is_grad_enabled()  # For a gradient of this gradient.
        if is_plain(dy) and not is_tracked:
            (dx,) = run(ctx.name, [saved[-1], dy], ctx.pooling)
        else:
            with torch.enable_grad():
                y = ctx.original(x := saved[0].requires_grad_())
            (dx,) = torch.autograd.grad(y, x, dy, create_graph=is_tracked)
        return dx, None, None, None
