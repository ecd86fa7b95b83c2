"""Optimisers, with PyTorch's formulas. They change nothing in place, so a step can be compiled."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, DTypeError, ShapeError, blame
from strida.functions.arithmetic import expm1, sqrt, where
from strida.functions.creation import zeros, zeros_like
from strida.functions.types import astype, cast, finfo, floating
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor
from strida.transforms import trees
from strida.transforms.jit import jit

__all__ = ["SGD", "AdamW"]

Params = TypeVar("Params")  # Arrays in any nesting of dicts, lists, tuples and dataclasses.
# The count of steps, and for each of `_state_names` a tree like the params.
State = dict[str, Any]
UPDATES = "updates"  # The state that counts a weight's own steps. All other state has its shape.


def _check_range(name: str, value: object, below: float = math.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise ArgumentError(f"{name} must be a number from 0{limit}, but got {value!r}")


@dataclass(frozen=True)
class _Optimiser(ABC):
    lr: float

    @property
    @abstractmethod
    def _state_names(self) -> tuple[str, ...]:
        """The names of the state that it keeps for each weight."""

    @abstractmethod
    def _step(
        self, w: Tensor, grad: Tensor, lr: Tensor | float, *own_state: Tensor
    ) -> tuple[Tensor, ...]:
        """One weight after this step, and its new state."""

    def init(self, params: object) -> State:
        """The state before the first step. For the half types it is float32."""
        weights, structure = trees.flatten(params)
        state: State = {"step": zeros((), dtype=dtypes.INT64)}
        for name in self._state_names:
            state[name] = trees.unflatten(structure, [_initial_state(name, w) for w in weights])
        return state

    def update(
        self, params: Params, grads: object, state: State, lr: float | Tensor | Array | None = None
    ) -> tuple[Params, State]:
        """New params and state, from gradients that are nested as the params are.

        `lr` overrides the optimiser's own, and may be traced.
        """
        with blame(type(self).__name__):
            lr = self.lr if lr is None else lr
            if not isinstance(lr, Tensor | np.ndarray) or lr.shape:
                _check_range("lr", lr)
                lr = float(lr)
            # The rate is an input, so optimisers that differ only in that share a compiled program.
            return _update(replace(self, lr=0), params, grads, state, lr)


def _initial_state(name: str, w: ArrayLike | None) -> Tensor | None:
    if w is None:
        return None
    return zeros((), dtype=dtypes.INT64) if name == UPDATES else zeros_like(floating(w))


@jit(static_argnames="optimiser")
def _update(
    optimiser: _Optimiser, params: Params, grads: object, state: State, lr: Tensor | Array | float
) -> tuple[Params, State]:
    names = optimiser._state_names
    if not isinstance(state, dict) or state.keys() != {"step", *names}:
        raise ArgumentError(
            f"the state must be a dict with the keys {['step', *names]}, as `init` gives it"
        )
    weights, structure = trees.flatten(params)
    given = {"grads": grads} | {f"state[{name!r}]": state[name] for name in names}
    columns, rows = [trees.leaves_like(structure, tree, role) for role, tree in given.items()], []
    for path, w, grad, *own_state in zip(
        trees.paths(structure, ""), weights, *columns, strict=True
    ):
        if w is not None and grad is not None:
            _check_fit(path, as_tensor(w), dict(zip(given, (grad, *own_state), strict=True)))
            wide = floating(w)
            rate = cast(lr, wide.dtype) if isinstance(lr, Tensor | np.ndarray) else lr
            updated, *own_state = optimiser._step(
                wide, cast(grad, wide.dtype), rate, *map(as_tensor, own_state)
            )
            w, own_state = (
                cast(updated, as_tensor(w).dtype),
                list(map(_flush_subnormals, own_state)),
            )
        rows.append((w, *own_state))
    params, *kept = (
        trees.unflatten(structure, [row[n] for row in rows]) for n in range(len(given))
    )
    return params, {"step": state["step"] + 1, **dict(zip(names, kept, strict=True))}


def _flush_subnormals(x: Tensor) -> Tensor:
    """Without a gradient, state decays to subnormal numbers, which would slow every later step."""
    if not dtypes.is_float(x.dtype):
        return x
    return where(abs(x) < finfo(x.dtype).smallest_normal, 0, x)


def _check_fit(path: str, w: Tensor, others: dict[str, ArrayLike]) -> None:
    if not dtypes.is_float(w.dtype):
        raise DTypeError(f"params{path} holds {w.dtype}, but only floats can be trained")
    for role, other in others.items():
        if UPDATES not in role and (shape := as_tensor(other).shape) != w.shape:
            raise ShapeError(f"{role}{path} has shape {shape}, but params{path} has {w.shape}")


@dataclass(frozen=True)
class SGD(_Optimiser):
    """Gradient descent. The decay is added to the gradient, before the momentum."""

    lr: float
    momentum: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    def __post_init__(self) -> None:
        with blame("SGD"):
            for name in ("lr", "momentum", "weight_decay"):
                _check_range(name, getattr(self, name))

    @property
    def _state_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _step(
        self, w: Tensor, grad: Tensor, lr: Tensor | float, *own_state: Tensor
    ) -> tuple[Tensor, ...]:
        if self.weight_decay:
            grad = w * float(self.weight_decay) + grad
        if not self.momentum:
            return (w - grad * lr,)
        velocity = own_state[0] * float(self.momentum) + grad
        direction = velocity * float(self.momentum) + grad if self.nesterov else velocity
        return w - direction * lr, velocity


@dataclass(frozen=True)
class AdamW(_Optimiser):
    """Adam, with a decay that shrinks the weights directly."""

    lr: float = 1e-3
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        with blame("AdamW"):
            for name in ("lr", "weight_decay", "eps"):
                _check_range(name, getattr(self, name))
            if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
                raise ArgumentError(f"betas must be a pair of numbers, but got {self.betas!r}")
            for beta in self.betas:
                _check_range("each of betas", beta, below=1)
        object.__setattr__(self, "betas", tuple(map(float, self.betas)))

    @property
    def _state_names(self) -> tuple[str, ...]:
        return "mean", "mean_square", UPDATES

    def _step(
        self, w: Tensor, grad: Tensor, lr: Tensor | float, *own_state: Tensor
    ) -> tuple[Tensor, ...]:
        (beta1, beta2), updates = self.betas, own_state[2] + 1
        count = astype(updates, w.dtype)
        mean = own_state[0] * beta1 + grad * (1 - beta1)
        square = own_state[1] * beta2 + grad * grad * (1 - beta2)
        # The bias corrections 1 - beta**count, without the cancellation.
        corrections = [
            -expm1(count * (math.log(beta) if beta else -math.inf)) for beta in self.betas
        ]
        denominator = sqrt(square) * (1 / sqrt(corrections[1])) + float(self.eps)
        return (
            w * (1 - lr * float(self.weight_decay)) - mean * (lr / corrections[0]) / denominator,
            mean,
            square,
            updates,
        )
