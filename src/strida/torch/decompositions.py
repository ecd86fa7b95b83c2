"""The operators that PyTorch writes in terms of others before strida sees a graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._prims.rng_prims import run_with_rng_state

from strida.torch.operators import RULES

aten = torch.ops.aten
# Common operators that PyTorch can write in terms of strida's, but does not by default.
BEYOND_CORE = [aten.addmv, aten.linalg_vector_norm, aten.replication_pad1d_backward,
               aten.replication_pad2d_backward, aten.narrow_copy, aten.view_copy]  # fmt: skip


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Those that lead to the Core ATen operators, but for what strida takes whole.

    Random operators stay as they are, so that a seed gives the numbers that it gives eagerly.
    """
    known = {**core_aten_decompositions(), **get_decompositions(BEYOND_CORE)}
    table = {
        operator: decomposition
        for operator, decomposition in known.items()
        if operator not in RULES and not is_random(operator)
    }
    return table | {aten.native_dropout.default: _dropout}


def is_random(operator: Any) -> bool:
    tags = getattr(operator, "tags", ())
    return operator is run_with_rng_state or torch.Tag.nondeterministic_seeded in tags


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask does not depend on x, so PyTorch can draw it without splitting strida's program."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    order = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(x)[0]
    blank = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
    mask = aten.bernoulli.p(blank, 1 - p).permute([order.index(axis) for axis in range(x.ndim)])
    return x * mask * (1 / (1 - p)), mask
