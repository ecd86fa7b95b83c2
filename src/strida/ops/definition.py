"""Declares an operator from a NumPy function, a shape rule and one derivative for each input.

The function and the shape rule take the inputs and then the options. A derivative takes what it
needs, by name:

    f             the operators, as in `f.sum(dy, axis=0)`
    x, x2, ...    the inputs, and `shape`, `shape2`, ... where their shapes are enough
    y, y2, ...    the results, and `dy`, `dy2`, ... for their gradients
    used          for each result, whether a gradient reached it; None if that is not known
    slices        for each of several results, the keys of the slices through which alone a
                  gradient reached it, or else None; None if that is not known
    axis, ...     the options

It may return a broadcast shape or a wider type, which is summed and cast to fit the input.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array, DType
from strida.core.errors import NUMPY_ERRORS, DTypeError, translated
from strida.core.spec import Spec
from strida.ops import registry
from strida.ops.attributes import Attributes, NoAttributes
from strida.ops.registry import ArrayOperator, Emit, GradientRule
from strida.ops.traits import Trait

Derivative: TypeAlias = Callable[..., Any] | None
SlicesRead: TypeAlias = list[list[tuple[object, ...]] | None]


def define(
    name: str,
    summary: str,
    function: Callable[..., Any],
    infer: Callable[..., Any],
    *derivatives: Derivative,
    gradient: GradientRule | None = None,
    needs: Iterable[str] = ("dy",),
    reads: Callable[..., set[str]] | None = None,
    for_gradient: Callable[[Sequence[Spec], Any], Attributes] | None = None,
    record: Callable[..., Attributes] = NoAttributes,
    traits: Sequence[Trait] = (),
    in_numpy: bool = True,
) -> ArrayOperator:
    """An operator with any number of inputs gives a whole `gradient` rule, and its `needs`."""

    def shape_rule(specs: Sequence[Spec], attributes: Attributes) -> tuple[Spec, ...]:
        try:
            results = infer(*specs, *attributes)
        except NUMPY_ERRORS as error:
            raise translated(error, received(specs)) from None
        return (results,) if isinstance(results, Spec) else tuple(results)

    def reference(arrays: Sequence[Array], attributes: Attributes) -> tuple[Array, ...]:
        results = function(*arrays, *attributes)
        return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))

    if derivatives:
        reads = functools.partial(_keys_read, derivatives)
        gradient = functools.partial(_gradient, derivatives)
        read = {name.rstrip("23") for rule in derivatives if rule for name in _parameters(rule)}
        needs = read & {"dy", "x", "y"}
    operator = ArrayOperator(
        name, summary, shape_rule, reference, gradient, frozenset(needs if gradient else ()),
        reads, for_gradient, function=function, record=record, traits=traits, in_numpy=in_numpy,
    )  # fmt: skip
    registry.add(operator)
    return operator


def received(specs: Sequence[Spec]) -> str:
    return f"it received {' and '.join(map(str, specs))}"


def numbered(name: str, values: Sequence[Any]) -> dict[str, Any]:
    """The keys x, x2, x3 and so on."""
    return {f"{name}{n}" if n > 1 else name: value for n, value in enumerate(values, start=1)}


class Operators:
    """The `f` of a derivative."""

    def __init__(self, emit: Emit) -> None:
        self.emit = emit

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator = registry.array_operator(name)

        def call(*inputs: Any, **options: Any) -> Any:
            return self.emit(name, inputs, operator.record(**options))

        return call


def _parameters(derivative: Callable[..., Any]) -> tuple[str, ...]:
    return derivative.__code__.co_varnames[: derivative.__code__.co_argcount]


@functools.cache
def _keys_by_wanted(derivatives: tuple[Derivative, ...], wanted: tuple[bool, ...]) -> set[str]:
    rules = [rule for rule, is_wanted in zip(derivatives, wanted, strict=False) if is_wanted]
    return {name for rule in rules if rule for name in _parameters(rule)}


def _keys_read(derivatives: tuple[Derivative, ...], wanted: tuple[bool, ...], _: Any) -> set[str]:
    return _keys_by_wanted(derivatives, wanted)


def _gradient(
    derivatives: Sequence[Derivative],
    emit: Emit,
    saved: Mapping[str, Any],
    specs: Sequence[Spec],
    attributes: Attributes,
) -> tuple[Any, ...]:
    f = Operators(emit)
    known = {"f": f, "used": None, "slices": None, **saved, **attributes._asdict()}
    known |= numbered("shape", [spec.shape for spec in specs])
    gradients: list[Any] = [None] * len(specs)
    wanted = saved.get("wanted")
    for position, (rule, spec) in enumerate(zip(derivatives, specs, strict=False)):
        if rule and dtypes.is_float(spec.dtype) and (not wanted or wanted[position]):
            gradients[position] = fitted(f, rule(*map(known.__getitem__, _parameters(rule))), spec)
    return tuple(gradients)


def fitted(f: Operators, gradient: Any, spec: Spec) -> Any:
    """The gradient of an input that was broadcast and promoted."""
    if gradient.shape != spec.shape:
        extra = gradient.ndim - spec.ndim
        padded = (1,) * extra + spec.shape
        axes = tuple(axis for axis, size in enumerate(gradient.shape) if size != padded[axis])
        summed = f.sum(gradient, axis=axes, keepdims=True) if axes else gradient
        gradient = f.reshape(summed, to=spec.shape)
    return cast(f, gradient, spec.dtype)


def cast(f: Operators, value: Any, dtype: DType) -> Any:
    return value if value.dtype == dtype else f.astype(value, dtype=dtype)


@functools.cache
def result_types(
    function: Callable[..., Any], inputs: tuple[DType, ...], *options: Any
) -> tuple[DType, ...]:
    """Found by trying the function on 1 x 1 matrices, so a rule cannot drift from eager results."""
    try:
        with np.errstate(all="ignore"):
            results = function(*(np.ones((1, 1), dtype) for dtype in inputs), *options)
    except TypeError:
        names = " and ".join(map(str, inputs))
        raise DTypeError(f"it is not defined for {names}; convert with astype") from None
    return tuple(result.dtype for result in (results if isinstance(results, tuple) else [results]))


def result_type(function: Callable[..., Any], specs: Sequence[Spec], *options: Any) -> DType:
    return result_types(function, tuple([spec.dtype for spec in specs]), *options)[0]


def rearranges(function: Callable[..., Array], inputs: int = 1) -> Callable[..., Spec]:
    """The shape rule of a function that only moves elements: try it on elements of no bytes."""

    def infer(*arguments: Any) -> Spec:
        specs, options = arguments[:inputs], arguments[inputs:]
        return Spec(function(*map(hollow, specs), *options).shape, specs[0].dtype)

    return infer


_NO_BYTES = np.dtype([])


def hollow(spec: Spec) -> Array:
    return np.empty(spec.shape, _NO_BYTES)
