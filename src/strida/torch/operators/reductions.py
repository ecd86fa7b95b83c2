"""Reductions, and running sums."""

from collections.abc import Callable, Sequence

import strida as sd
from strida.core.dims import larger
from strida.functions.types import cast
from strida.nn.statistics import moments
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import rule

Axes = int | Sequence[int] | None


def _axes(x: Tensor, axes: Axes) -> tuple[int, ...]:
    """None and an empty list both stand for all."""
    given = [axes] if isinstance(axes, int) else axes
    return tuple(given if given and x.ndim else range(x.ndim))


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def along(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
        return reduce(x, _axes(x, axes), keepdims=keepdims)

    return along


rule("sum", "sum.dim_IntList", "prims::sum", types="promoted")(_reduction(sd.sum))
rule("mean", "mean.dim", types="promoted")(_reduction(sd.mean))
rule("prod", "prod.dim_int", types="promoted")(_reduction(sd.prod))
rule("amax", "max")(_reduction(sd.max))
rule("amin", "min")(_reduction(sd.min))
rule("any", "any.dim")(_reduction(sd.any))


@rule("any.dims")
def any_along(x: Tensor, axes: Sequence[int] | None, keepdims: bool) -> Tensor:
    """Here an empty list stands for no axis."""
    return sd.any(x, () if axes == [] else _axes(x, axes), keepdims=keepdims)


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def along(x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
        return find(x, axis if x.ndim else None, keepdims=keepdims)

    return along


def _extreme(reduce: Callable[..., Tensor], find: Callable[..., Tensor]) -> Callable[..., object]:
    return lambda *arguments: (_reduction(reduce)(*arguments), _position(find)(*arguments))


rule("argmax")(_position(sd.argmax))
rule("argmin")(_position(sd.argmin))
rule("max.dim")(_extreme(sd.max, sd.argmax))
rule("min.dim")(_extreme(sd.min, sd.argmin))


@rule("var_mean.correction")
def variance_and_mean(
    x: Tensor, given: Axes, correction: float | None, keepdims: bool
) -> tuple[Tensor, Tensor]:
    axes = _axes(x, given)
    statistics, mean = moments(x, axes), sd.mean(x, axes, keepdims=True)
    count = x.size // larger(mean.size, 1)
    freedom = sd.maximum(cast(count, x.dtype) - (1 if correction is None else correction), 0)
    variance = statistics.variance * (count / freedom)
    return (variance, mean) if keepdims else (sd.squeeze(variance, axes), sd.squeeze(mean, axes))


@rule("var.correction")
def variance(x: Tensor, axes: Axes, correction: float | None, keepdims: bool) -> Tensor:
    return variance_and_mean(x, axes, correction, keepdims)[0]


@rule("cumsum", types="promoted")
def running_sum(x: Tensor, axis: int) -> Tensor:
    return sd.cumulative_sum(x, axis=axis) if x.ndim else x
