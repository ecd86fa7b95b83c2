"""Reverse-mode gradients of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from strida.core import dtypes, shapes
from strida.core.errors import ArgumentError, DTypeError, ShapeError, blame
from strida.functions.arranging import copy
from strida.functions.creation import asarray, full_like, ones, zeros_like
from strida.functions.types import astype, cast
from strida.ops.elementwise import STOP_GRADIENT
from strida.tensor.eager import compute
from strida.tensor.symbolic import Symbolic, tracing
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_tensor, is_plain
from strida.transforms import trees
from strida.transforms.recorder import Recorder, Traced
from strida.transforms.tape import Tape, Tracked

__all__ = ["grad", "stop_gradient", "value_and_grad", "vjp"]


def stop_gradient(x: ArrayLike, /) -> Tensor:
    """x, as a constant to every gradient."""
    return compute(STOP_GRADIENT, x)


class _Forward:
    """One call of a function on a tape."""

    def __init__(
        self, name: str, f: Callable[..., object], primals: tuple[object, ...], has_aux: bool
    ) -> None:
        self.name, self.tape = name, Tape()
        leaves, self.structure = trees.flatten(primals)
        with blame(name):
            self.inputs = [x if x is None else self.tape.track(_primal(x)) for x in leaves]
        with tracing(self.tape):
            result = f(*trees.unflatten(self.structure, self.inputs))
        pair = result if has_aux else (result, None)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise ArgumentError(f"{name}: with has_aux=True the function must return (value, aux)")
        self.outputs, self.output_structure = trees.flatten(pair[0])
        self.value = self._untracked(pair[0])
        self.aux = self._untracked(pair[1]) if has_aux else None

    def _untracked(self, tree: object) -> object:
        leaves, structure = trees.flatten(tree)
        return trees.unflatten(structure, map(self.tape.primal_of, leaves))

    def backward(self, cotangents: Sequence[object], keep: bool) -> tuple[object, ...]:
        seeds: dict[int, Tensor] = {}
        for y, dy in zip(self.outputs, cotangents, strict=True):
            if (number := self.tape.number_of(y)) is not None and dy is not None:
                with blame(self.name):
                    seed = _seed(y, dy)
                seeds[number] = seeds[number] + seed if number in seeds else seed
        taken = set(map(id, seeds.values()))
        found = self.tape.backward(dict(seeds), keep)
        gradients = (_gradient(x, found, taken) for x in self.inputs)
        return tuple(trees.unflatten(self.structure, gradients))


def _primal(x: object) -> Tensor:
    tensor = as_tensor(x)
    if not dtypes.is_float(tensor.dtype):
        raise DTypeError(f"only floats have gradients, but an argument holds {tensor.dtype}")
    return astype(tensor, tensor.dtype) if isinstance(x, Symbolic) and x.is_weak else tensor


def _seed(y: Tensor, dy: object) -> Tensor:
    seed = cast(dy, y.dtype)
    if seed.shape != y.shape:
        raise ShapeError(f"a result has shape {y.shape}, but its gradient has {seed.shape}")
    while isinstance(y, Tracked):
        y = y._primal
    if isinstance(y, Traced) and not isinstance(seed, Symbolic):
        # In the graph, or what the rules make of it would be worked out now, and stored.
        assert isinstance(y._trace, Recorder)
        return Traced(y._trace, y._trace.value_of(seed))
    return full_like(y, seed.item()) if _is_number(seed, y) else seed


def _is_number(seed: Tensor, y: Tensor) -> bool:
    """Whether a plain number stands for the gradient of a scalar on a GPU."""
    return is_plain(seed) and not seed.ndim and not y.device.is_host


def _gradient(x: Tracked | None, found: dict[int, Tensor], taken: set[int]) -> Tensor | None:
    """Each is a writable array of its own, though rules may pass one array on to several inputs."""
    if x is None:
        return None
    if (dx := found.get(x._number)) is None:
        return zeros_like(x)
    if not isinstance(dx, Symbolic) and (dx.is_view or id(dx) in taken):
        return copy(dx)
    taken.add(id(dx))
    return dx


def vjp(f: Callable[..., object], *primals: object, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function from its gradient to a tuple with each argument's gradient.

    With `has_aux`, f returns a pair, and its second part comes back as a third result.
    """
    forward = _Forward("vjp", f, primals, has_aux)
    visible = [x._primal for x in forward.inputs if x is not None]
    forward.tape.detach_from([*visible, *trees.flatten((forward.value, forward.aux))[0]])

    def pullback(dy: object) -> object:
        with blame("vjp"):
            cotangents = trees.leaves_like(forward.output_structure, dy, "the gradient")
        return forward.backward(cotangents, keep=True)

    return (forward.value, pullback, forward.aux) if has_aux else (forward.value, pullback)


def _differentiated(
    name: str, f: Callable[..., object], argnums: Ints, has_aux: bool
) -> Callable[..., object]:
    with blame(name):
        chosen = shapes.as_ints(argnums, "argnums")
        if not callable(f):
            raise DTypeError(f"it takes a function, not a {type(f).__name__}")

    @functools.wraps(f)
    def call(*arguments: object, **options: object) -> object:
        count = len(arguments)
        positions = [n % count for n in chosen if -count <= n < count]
        if len(set(positions)) != len(chosen):
            raise ArgumentError(
                f"{name}: argnums={argnums} must name distinct positional arguments, of {count}"
            )

        def of_chosen(*primals: object) -> object:
            given = dict(enumerate(arguments)) | dict(zip(positions, primals, strict=True))
            return f(*given.values(), **options)

        forward = _Forward(name, of_chosen, tuple(arguments[n] for n in positions), has_aux)
        value = _scalar(name, forward.value)
        gradients = forward.backward([ones((), dtype=value.dtype)], keep=False)
        gradient = gradients if isinstance(argnums, tuple | list) else gradients[0]
        if name == "grad":
            return (gradient, forward.aux) if has_aux else gradient
        return ((value, forward.aux) if has_aux else value), gradient

    return call


def _scalar(name: str, value: object) -> Tensor:
    if value is None or isinstance(value, tuple | list | dict):
        raise ArgumentError(
            f"{name}: the function must return one number, not a {type(value).__name__}; "
            "use has_aux=True to return more"
        )
    tensor = asarray(value)
    if tensor.shape:
        raise ShapeError(
            f"{name}: the function must return a scalar, not shape {tensor.shape}; "
            "sum it, or use vjp"
        )
    if not dtypes.is_float(tensor.dtype):
        raise DTypeError(f"{name}: the function must return a float, not {tensor.dtype}")
    return tensor


def grad(
    f: Callable[..., object], argnums: Ints = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of a scalar function, by one argument or a tuple of them.

    With `has_aux`, f returns (value, aux), and the new function (gradient, aux).
    """
    return _differentiated("grad", f, argnums, has_aux)


def value_and_grad(
    f: Callable[..., object], argnums: Ints = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but the new function returns (what f returns, gradient)."""
    return _differentiated("value_and_grad", f, argnums, has_aux)
