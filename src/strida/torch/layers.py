"""Subclasses of PyTorch's pooling layers that call strida, and `accelerate` to install them."""

import copy
import functools
from typing import Any, Self, TypeVar

import torch
from torch import nn

from strida.core.errors import DTypeError, StridaError
from strida.core.pool_config import AdaptiveConfig
from strida.ops.pooling.attributes import Pooling
from strida.torch.autograd import Pool, is_plain, run
from strida.torch.windows import POOLED_AXES, layout_of, per_axis, sliding

Module = TypeVar("Module", bound=nn.Module)


def _in_order_of_result(x: torch.Tensor, operator: str, rank: int) -> torch.Tensor:
    """strida's results follow x. PyTorch's are contiguous, unless it has a channels-last kernel."""
    if x.ndim == rank + 2 and (rank == 2 or (rank == 3 and operator == "max_pool")):
        order = torch.channels_last if rank == 2 else torch.channels_last_3d
        if x.is_contiguous(memory_format=order):
            return x
    return x.contiguous()


_sliding = functools.lru_cache(1024)(sliding)


class _Accelerated:
    """The mixin of the subclasses. It reads the options at each call, since they may change."""

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        original = super().forward  # type: ignore[misc]
        operator, rank = OPERATORS[self._original()]
        if not (is_plain(input) and _is_supported(self) and input.ndim - rank in (1, 2)):
            return original(input)
        if rank == 3 and torch.is_autocast_enabled("cpu"):  # Which would widen the type first.
            return original(input)
        x = _in_order_of_result(input, operator, rank)
        try:
            pooling = self._pooling(operator, rank, x.shape)
            if x.requires_grad and torch.is_grad_enabled():
                return Pool.apply(x, operator, pooling, original)
            return run(operator, [x], pooling)[0]
        except StridaError as error:
            if not isinstance(error, ValueError | TypeError):
                raise
        return original(input)  # It has its own error for this shape, or its own answer.

    def _original(self) -> type[nn.Module]:
        return next(kind for kind in type(self).__mro__ if kind in OPERATORS)

    def _pooling(self: Any, operator: str, rank: int, shape: tuple[int, ...]) -> Pooling:
        layout = layout_of(len(shape), rank)
        reducer = operator.removesuffix("_pool").removeprefix("adaptive_")
        if operator.startswith("adaptive"):
            pairs = zip(per_axis(self.output_size, rank), shape[-rank:], strict=False)
            sizes = [size if wanted is None else wanted for wanted, size in pairs]
            return Pooling(reducer, AdaptiveConfig.of(sizes, layout))
        return _sliding(
            reducer,
            layout,
            per_axis(self.kernel_size, rank),
            per_axis(self.stride or self.kernel_size, rank),
            per_axis(self.padding, rank),
            per_axis(getattr(self, "dilation", 1), rank),
            bool(self.ceil_mode),
            bool(getattr(self, "count_include_pad", False)),
        )

    def __prepare_scriptable__(self) -> Self:
        """TorchScript cannot call strida, so it gets PyTorch's layer."""
        plain = copy.copy(self)
        plain.__class__ = self._original()
        return plain


# For each of PyTorch's layers, strida's operator and the number of pooled axes.
OPERATORS = {
    getattr(nn, f"{prefix}Pool{rank}d"): (operator, rank)
    for prefix, operator in {
        "Max": "max_pool",
        "Avg": "avg_pool",
        "AdaptiveMax": "adaptive_max_pool",
        "AdaptiveAvg": "adaptive_avg_pool",
    }.items()
    for rank in POOLED_AXES
}
SUBCLASSES = {
    kind: type(kind.__name__, (_Accelerated, kind), {"__module__": __name__}) for kind in OPERATORS
}
globals().update({kind.__name__: kind for kind in SUBCLASSES.values()})  # For pickle to find.


def _is_supported(layer: nn.Module) -> bool:
    options = vars(layer)
    return not options.get("return_indices") and options.get("divisor_override") is None


def accelerate(module: Module) -> Module:
    """Have strida compute the module's pooling layers. It is changed in place, and returned."""
    if not isinstance(module, nn.Module):
        raise DTypeError(f"accelerate: it takes a torch.nn.Module, not a {type(module).__name__}")
    for layer in module.modules():
        if type(layer) in SUBCLASSES and _is_supported(layer):
            layer.__class__ = SUBCLASSES[type(layer)]  # Which keeps its hooks and its place.
    return module
