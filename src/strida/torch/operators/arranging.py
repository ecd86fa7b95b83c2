"""Views, and the operators that only move elements."""

import itertools
from collections.abc import Sequence

import strida as sd
from strida.core import shapes
from strida.core.spec import Spec
from strida.functions.types import cast
from strida.ops.attributes import BasicIndex, IntoView
from strida.tensor.dispatch import emit
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import rule

END = 2**63 - 1  # PyTorch's bound of a slice that has none.


@rule("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims", types="kept")
def reshape(x: Tensor, *options: object, like: Spec) -> Tensor:
    return x.reshape(like.shape)


@rule("expand", types="kept")
def expand(x: Tensor, size: Sequence[int], *, like: Spec) -> Tensor:
    return sd.broadcast_to(x, like.shape)


@rule("permute", types="kept")
def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return sd.permute_dims(x, tuple(axis % x.ndim for axis in axes))


@rule("t", "transpose.int", types="kept")
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    if x.ndim < 2:
        return x
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return sd.permute_dims(x, tuple(axes))


def _key(ndim: int, axis: int, entry: int | slice) -> tuple[int | slice, ...]:
    return tuple(entry if n == axis % ndim else slice(None) for n in range(ndim))


def slice_of(start: int | None, end: int | None, step: int) -> slice:
    return slice(start, None if isinstance(end, int) and end == END else end, step)


@rule("slice.Tensor", types="kept")
def sliced(x: Tensor, axis: int, start: int | None, end: int | None, step: int = 1) -> Tensor:
    return x[_key(x.ndim, axis, slice_of(start, end, step))]


@rule("select.int", types="kept")
def select(x: Tensor, axis: int, index: int) -> Tensor:
    return x[(*_key(x.ndim, axis, index), ...)]


def _embedded(x: Tensor, shape: Sequence[int], key: tuple[int | slice, ...]) -> Tensor:
    """Zeros, with x at the key."""
    result: Tensor = emit("embed", [x], IntoView(tuple(shape), "index", BasicIndex(key)))
    return result


@rule("slice_backward", types="kept")
def slice_backward(
    dy: Tensor, shape: Sequence[int], axis: int, start: int, end: int, step: int
) -> Tensor:
    return _embedded(dy, shape, _key(len(shape), axis, slice_of(start, end, step)))


@rule("select_backward", types="kept")
def select_backward(dy: Tensor, shape: Sequence[int], axis: int, index: int) -> Tensor:
    return _embedded(dy, shape, _key(len(shape), axis, index))


@rule("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", types="kept")
def split(x: Tensor, sizes: object, axis: int, *, like: Sequence[Spec]) -> list[Tensor]:
    bounds = itertools.accumulate((part.shape[axis] for part in like), initial=0)
    return [sliced(x, axis, start, end) for start, end in itertools.pairwise(bounds)]


@rule("cat", types="kept")
def concatenate(parts: Sequence[Tensor], axis: int, *, like: Spec) -> Tensor:
    """PyTorch skips empty vectors, whatever the shapes of the others."""
    kept = [cast(part, like.dtype) for part in parts if part.ndim == like.ndim]
    return sd.concat(kept, axis=axis)


@rule("repeat", types="kept")
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    return sd.tile(x, tuple(counts))


@rule("flip", types="kept")
def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return sd.flip(x, axis=tuple(axes)) if x.ndim else x


@rule("constant_pad_nd", types="kept")
def pad(x: Tensor, widths: Sequence[int], value: float, *, like: Spec) -> Tensor:
    """The widths come in pairs, from the last axis on. A negative one crops."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2)
    pairs += reversed(list(zip(widths[::2], widths[1::2], strict=True)))
    kept, places = [], []
    for size, (before, after) in zip(x.shape, pairs, strict=True):
        kept.append(slice(max(-before, 0), size + min(after, 0)))
        places.append(slice(max(before, 0), size + before + min(after, 0)))
    padded = _embedded(x[tuple(kept)], like.shape, tuple(places))
    if value == 0:
        return padded
    for axis, place in enumerate(places):
        if pairs[axis] != (0, 0):
            size = like.shape[axis]
            positions = sd.arange(size).reshape(shapes.with_extent((1,) * x.ndim, axis, size))
            is_inside = (positions >= place.start) & (positions < place.stop)
            padded = sd.where(is_inside, padded, cast(value, x.dtype))
    return padded
