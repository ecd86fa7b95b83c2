"""How an operator declares its gradient: with a `Derivative` for each input that has one.

    Derivative("x", lambda f, dy, x: dy * f.cos(x))

A rule is called with `f`, which applies operators, with `dy`, the gradient of the first result, and
then with the values that the derivative names. The tape saves only the inputs and results named.

    x, x2, x3       an input; `xs` is all of them, and `indices` all but the first
    y, y2, y3       a result; `ys` is all of them
    dy2, dy3        the gradient of a further result; `dys` is all of them
    shape, shape2   an input's shape; `specs` has the shapes and types of all
    wanted          for each input, whether its gradient is wanted
    used            for each result, whether a gradient reached it; the others' are zeros
    slices          for each result, the keys of the slices through which alone one did, or None
    attributes      the operator's record; any other name is one of its fields, such as `axis`

A rule may return a broadcast shape or a wider type, which is summed and cast to fit the input.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from strida.core.dims import is_surely_same
from strida.core.spec import Spec
from strida.ops.attributes import Attributes, BasicKey
from strida.ops.emitting import Operators, TensorLike, cast

T = TypeVar("T", bound=TensorLike)
Gradients: TypeAlias = Sequence[TensorLike | None]
SlicesRead: TypeAlias = Sequence[Sequence[BasicKey] | None]

ALL_INPUTS = -1

_EACH = (slice(0, 1), slice(1, 2), slice(2, 3))
_INPUTS = dict(zip(("x", "x2", "x3"), _EACH, strict=True), xs=slice(None), indices=slice(1, None))
_RESULTS = dict(zip(("y", "y2", "y3"), _EACH, strict=True), ys=slice(None))


class Saving(NamedTuple):
    """How one call runs forward under a tape."""

    attributes: Attributes  # They may add results for the rule, which the caller never sees.
    reads: str | None = None  # What the rule reads in this call, if not what was declared.


class Derivative:
    """A gradient rule, and the names of what it reads, with spaces between them.

    It is for the input at its own place in the operator's list, or at the place `of`. With
    `of=ALL_INPUTS`, the rule gives a gradient or None for each input.
    `saving(specs, attributes)` is for a rule whose needs depend on the call.
    """

    def __init__(
        self,
        reads: str,
        rule: Callable[..., TensorLike | Gradients],
        of: int | None = None,
        saving: Callable[[Sequence[Spec], Any], Saving] | None = None,
    ) -> None:
        self.reads, self.rule, self.of, self.saving = reads.split(), rule, of, saving
        self.inputs = [_INPUTS[name] for name in self.reads if name in _INPUTS]
        self.results = [_RESULTS[name] for name in self.reads if name in _RESULTS]

    def kinds_read(self) -> set[str]:
        """Which of dy, x, y and indices it reads."""
        inputs = {name if name == "indices" else "x" for name in self.reads if name in _INPUTS}
        return {"dy", *inputs, "y"} if self.results else {"dy", *inputs}


@functools.cache
def _reading(derivative: Derivative, reads: str) -> Derivative:
    return Derivative(reads, derivative.rule)


# For an operator whose result changes just as its input does.
UNCHANGED = Derivative("", lambda f, dy: dy)


class Backward(Generic[T]):
    """The backward pass of one call. It is made before the call, to say what must be saved."""

    __slots__ = ("attributes", "derivatives", "inputs", "results", "specs", "wanted")

    def __init__(
        self,
        gradient: Sequence[Derivative],
        specs: Sequence[Spec],
        attributes: Attributes,
        wanted: Sequence[bool],
    ) -> None:
        self.derivatives: list[tuple[int, Derivative]] = []
        for place, derivative in enumerate(gradient):
            of = place if derivative.of is None else derivative.of
            if of != ALL_INPUTS and not wanted[of]:
                continue
            if derivative.saving:
                attributes, reads = derivative.saving(specs, attributes)
                derivative = derivative if reads is None else _reading(derivative, reads)
            self.derivatives.append((of, derivative))
        self.specs, self.attributes, self.wanted = specs, attributes, wanted
        # The saved values, by position.
        self.inputs: dict[int, T] = {}
        self.results: dict[int, T] = {}

    def inputs_read(self) -> set[int]:
        places = range(len(self.specs))
        return {n for _, each in self.derivatives for part in each.inputs for n in places[part]}

    def results_read(self, count: int) -> set[int]:
        places = range(count)
        return {n for _, each in self.derivatives for part in each.results for n in places[part]}

    def run(
        self, f: Operators, dys: Sequence[T], used: Sequence[bool], slices: SlicesRead
    ) -> list[T | None]:
        """Each input's gradient, or None."""
        gradients: list[Any] = [None] * len(self.specs)
        for of, derivative in self.derivatives:
            values = [self._value(name, dys, used, slices) for name in derivative.reads]
            made: Any = derivative.rule(f, dys[0], *values)
            for n, dx in enumerate(made) if of == ALL_INPUTS else [(of, made)]:
                if dx is not None and self.wanted[n]:
                    gradients[n] = _fitted(f, dx, self.specs[n])
        return gradients

    def _value(
        self, name: str, dys: Sequence[T], used: Sequence[bool], slices: SlicesRead
    ) -> object:
        match name:
            case "x" | "x2" | "x3":
                return self.inputs[_INPUTS[name].start]
            case "y" | "y2" | "y3":
                return self.results[_RESULTS[name].start]
            case "shape" | "shape2":
                return self.specs[name == "shape2"].shape
            case "xs" | "indices":
                return [self.inputs[n] for n in range(len(self.specs))[_INPUTS[name]]]
            case "ys":
                return [self.results[n] for n in range(len(dys))]
            case "dy2" | "dy3":
                return dys[int(name[-1]) - 1]
            case "dys":
                return dys
            case "used":
                return used
            case "slices":
                return slices
            case "specs" | "wanted" | "attributes":
                return getattr(self, name)
        return getattr(self.attributes, name)


def _was_stretched(own: int, size: int) -> bool:
    """A sum over a symbolic extent is right even if that is 1, so it needs no guard."""
    return not is_surely_same(size, 1) if is_surely_same(own, 1) else size != own


def _fitted(f: Operators, gradient: TensorLike, spec: Spec) -> TensorLike:
    """The gradient of an input that was broadcast and promoted."""
    if not is_surely_same(gradient.shape, spec.shape):
        padded = (1,) * (gradient.ndim - spec.ndim) + spec.shape
        pairs = enumerate(zip(gradient.shape, padded, strict=True))
        axes = tuple(axis for axis, (size, own) in pairs if _was_stretched(own, size))
        summed = f.sum(gradient, axis=axes, keepdims=True) if axes else gradient
        gradient = f.reshape(summed, to=spec.shape)
    return cast(f, gradient, spec.dtype)
