"""Operators that users define."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, DTypeError, ShapeError, blame
from strida.core.spec import Spec
from strida.functions.types import cast
from strida.ops import registry
from strida.ops.attributes import UserOptions
from strida.ops.derivatives import ALL_INPUTS, Derivative, Gradients
from strida.ops.emitting import Operators
from strida.ops.registry import Operator
from strida.tensor.dispatch import emit
from strida.tensor.on_device import any_stored
from strida.tensor.symbolic import any_symbolic, plain, record
from strida.tensor.tensor import Tensor, as_array, wrap

STEP_NAMES = ("linear", "loop_fusion", "pack")  # Programs have steps with these names.


def register(
    name: str,
    infer: Callable[..., Any],
    reference: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    *,
    grad_needs: Iterable[str] = ("dy", "x", "y"),
    summary: str = "",
) -> Callable[..., Any]:
    """Add an operator, and return the function that applies it: `function(*arrays, **options)`.

    `infer(*specs, **options)` gives the result's (shape, dtype), or a list of them.
    `reference(*ndarrays, **options)` computes it in NumPy.
    `gradient(dy, y, *inputs, **options)` gives each input's gradient with strida's functions. It
    gets None for y or for the inputs if `grad_needs` leaves out "y" or "x".
    """
    with blame("register"):
        if not isinstance(name, str) or not name.isidentifier() or name in STEP_NAMES:
            raise ArgumentError(
                f"the name must be an identifier other than {STEP_NAMES}, not {name!r}"
            )
        if not all(map(callable, [infer, reference, gradient or infer])):
            raise DTypeError("infer, reference and gradient must be functions")
        needs = list(grad_needs) if gradient else []
        for need in needs:
            shapes.one_of(need, ("dy", "x", "y"), "each of grad_needs")
        rules = _Rules(name, infer, reference, gradient)
        summary = summary or "A user's operator"
        backward = [rules.derivative(needs)] if gradient else []
        registry.add(
            operator := Operator(
                name, summary, rules.infer, rules.reference, backward, record=UserOptions
            )
        )

    def apply(*inputs: Any, **options: Any) -> Any:
        with blame(name):
            pairs = [(key, _checked(key, plain(options[key]))) for key in sorted(options)]
        attributes = UserOptions(tuple(pairs))
        if any_symbolic(inputs):
            return record(operator, inputs, attributes)
        if any_stored(inputs):
            return emit(name, inputs, attributes)
        results = tuple(map(wrap, rules.reference([as_array(x) for x in inputs], attributes)))
        return results[0] if len(results) == 1 else results

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = summary
    return apply


def _checked(key: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_checked(key, item) for item in value)
    if value is not None and not isinstance(value, int | float | str | np.dtype):
        raise DTypeError(
            f"option {key} must be a number, string, dtype, None or a tuple of these, not {value!r}"
        )
    return value


class _Rules:
    """Holds what a user's functions return to what they declared, since kernels rely on that."""

    def __init__(self, name: str, infer: Any, reference: Any, gradient: Any) -> None:
        self.name, self._infer, self._reference, self._gradient = name, infer, reference, gradient

    def infer(self, specs: Sequence[Spec], options: UserOptions) -> tuple[Spec, ...]:
        given = self._infer(*specs, **dict(options.pairs))
        pairs = given if isinstance(given, list) else [given]
        if not pairs or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            raise ArgumentError(f"infer must give (shape, dtype) or a list of them, not {given!r}")
        return tuple(Spec(shapes.as_shape(shape), dtypes.as_dtype(dtype)) for shape, dtype in pairs)

    def reference(self, arrays: Sequence[Array], options: UserOptions) -> tuple[Array, ...]:
        with blame(self.name):
            specs = self.infer([Spec(array.shape, array.dtype) for array in arrays], options)
            views = [np.broadcast_to(array, array.shape) for array in arrays]  # Read-only.
            results = self._listed(
                self._reference(*views, **dict(options.pairs)), len(specs), "reference"
            )
            return tuple(
                _as_declared(as_array(result), spec, arrays)
                for result, spec in zip(results, specs, strict=True)
            )

    def derivative(self, needs: Sequence[str]) -> Derivative:
        optional = [f"{need}s" for need in ("x", "y") if need in needs]

        def rule(
            f: Operators,
            dy: Tensor,
            dys: Sequence[Tensor],
            specs: Sequence[Spec],
            options: UserOptions,
            *saved: Sequence[Tensor],
        ) -> Gradients:
            read = dict(zip(optional, saved, strict=True))
            xs, ys = read.get("xs", [None] * len(specs)), read.get("ys", [None] * len(dys))
            first = (dy, ys[0]) if len(dys) == 1 else (tuple(dys), tuple(ys))
            with blame(self.name):
                made = self._gradient(*first, *xs, **dict(options.pairs))
                return list(map(_as_gradient, self._listed(made, len(specs), "gradient"), specs))

        return Derivative(" ".join(["dys specs attributes", *optional]), rule, of=ALL_INPUTS)

    @staticmethod
    def _listed(given: Any, count: int, role: str) -> Sequence[Any]:
        values = given if isinstance(given, tuple | list) else [given]
        if len(values) != count:
            raise ArgumentError(f"the {role} must give {count} arrays, but gave {len(values)}")
        return values


def _as_declared(result: Array, spec: Spec, inputs: Sequence[Array]) -> Array:
    if result.shape != spec.shape:
        raise ShapeError(f"the reference gave shape {result.shape}, but infer gave {spec.shape}")
    if dtypes.kind_rank(result.dtype) > dtypes.kind_rank(spec.dtype):
        raise DTypeError(f"the reference gave {result.dtype}, but infer gave {spec.dtype}")
    is_shared = any(np.may_share_memory(result, array) for array in inputs)
    return result.astype(spec.dtype, copy=is_shared).view()


def _as_gradient(dx: Any, spec: Spec) -> Any:
    if dx is None or not dtypes.is_float(spec.dtype):
        return None
    dx = cast(dx, spec.dtype)
    if dx.shape != spec.shape:
        raise ShapeError(f"the gradient has shape {dx.shape}, but its input has {spec.shape}")
    return dx
