"""Eager PyTorch, which is also the reference for everyone's results."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from benchmarks.cases import Case
from benchmarks.timing import Call

# For suites to enter around a whole measurement, so that no call is charged for entering it.
inference_mode = torch.inference_mode


def pooling(case: Case) -> Callable[[torch.Tensor], torch.Tensor]:
    layer = case.layer
    if layer.op == "global":
        adaptive = getattr(functional, f"adaptive_avg_pool{layer.rank}d")
        return lambda x: adaptive(x, 1)
    window, stride, padding = layer.window, layer.stride, layer.padding
    if layer.rank == 1 and case.channels_last:
        # PyTorch has channels-last kernels only for images and volumes: pool a one-row image.
        planar = getattr(functional, f"{layer.op}_pool2d")
        return lambda x: planar(x.unsqueeze(2), (1, window), (1, stride), (0, padding)).squeeze(2)
    pool = getattr(functional, f"{layer.op}_pool{layer.rank}d")
    return lambda x: pool(x, window, stride, padding)


def forward(case: Case, x: np.ndarray, threads: int, device: str = "cpu") -> Call:
    torch.set_num_threads(threads)
    pool, tensor = pooling(case), torch.from_numpy(x).to(device)
    return lambda: pool(tensor)


def forward_and_backward(
    case: Case, x: np.ndarray, dy: np.ndarray, threads: int, device: str = "cpu"
) -> Call:
    """The call returns (y, dx)."""
    torch.set_num_threads(threads)
    pool, upstream = pooling(case), torch.from_numpy(dy).to(device)
    leaf = torch.from_numpy(x).to(device).requires_grad_()

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        y = pool(leaf)
        (dx,) = torch.autograd.grad(y, leaf, upstream)
        return y.detach(), dx

    return call


def bare_call(op: str, x: np.ndarray, window: int, threads: int) -> Call:
    """With no wrapper and no optional argument, for timing the overhead of a call."""
    torch.set_num_threads(threads)
    pool, tensor = getattr(functional, f"{op}_pool2d"), torch.from_numpy(x)
    return lambda: pool(tensor, window)
