"""Pooling as a PyTorch function, on PyTorch's memory and threads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from strida.array.devices import CPU
from strida.array.dispatch import emit
from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.spec import Spec
from strida.ops.pooling import with_tags
from strida.ops.pooling_attributes import Pooling


def _as_array(x: Any) -> Array:
    if x.dtype == torch.bfloat16:  # Which PyTorch does not hand to NumPy.
        return np.asarray(x.detach().view(torch.int16).numpy()).view(dtypes.bfloat16())
    return np.asarray(x.numpy(force=True))


def _as_torch(x: Any) -> Any:
    array = np.asarray(x)
    if array.dtype.kind == "V":
        # Detached, since autograd forbids writing into a view that a function returns.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


def run(name: str, inputs: list[Any], pooling: Pooling) -> list[Any]:
    with CPU.using_openmp(torch._C.__file__, torch.get_num_threads()):
        results = emit(name, list(map(_as_array, inputs)), pooling)
    return list(map(_as_torch, results if isinstance(results, tuple) else [results]))


class Pool(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, name: str, pooling: Pooling, original: Callable[..., Any]) -> Any:
        pooling = with_tags([Spec(tuple(x.shape), dtypes.FLOAT32)], pooling)
        y, *tags = run(name, [x], pooling)
        ctx.save_for_backward(x, *tags)
        ctx.name, ctx.original = f"{name}_grad", original
        ctx.pooling = pooling._replace(return_indices=False, input_shape=tuple(x.shape))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():  # A gradient of this gradient is wanted, which PyTorch tracks.
            (dx,) = torch.autograd.grad(ctx.original(saved[0]), saved[0], dy, create_graph=True)
        else:
            (dx,) = run(ctx.name, [saved[-1], dy], ctx.pooling)
        return dx, None, None, None
