"""Optimisers, with PyTorch's formulas. They change nothing in place, so a step can be compiled."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strida.core import dtypes
from strida.core.errors import ArgumentError, DTypeError, ShapeError, blame
from strida.functions.arithmetic import expm1, sqrt, where
from strida.functions.creation import zeros, zeros_like
from strida.functions.types import astype, cast, finfo, floating
from strida.tensor.tensor import Tensor, as_tensor
from strida.transforms import trees
from strida.transforms.jit import jit

__all__ = ["SGD", "AdamW"]

State = dict[str, Any]  # The count of steps, and for each of `_memories` a tree like the params.
UPDATES = "updates"  # The memory that counts a weight's own steps. All others have its shape.


def _check_range(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise ArgumentError(f"{name} must be a number from 0{limit}, but got {value!r}")


@dataclass(frozen=True)
class _Optimiser(ABC):
    lr: float

    @property
    @abstractmethod
    def _memories(self) -> tuple[str, ...]:
        """The names of what it keeps for each weight."""

    @abstractmethod
    def _moved(self, w: Tensor, grad: Tensor, lr: Any, *memories: Tensor) -> tuple[Tensor, ...]:
        """One weight after this step, and its new memories."""

    def init(self, params: Any) -> State:
        """The state before the first step. For the half types it is float32."""
        weights, structure = trees.flatten(params)
        state: State = {"step": zeros((), dtype=dtypes.INT64)}
        for name in self._memories:
            state[name] = trees.unflatten(structure, [_blank(name, w) for w in weights])
        return state

    def update(self, params: Any, grads: Any, state: State, lr: Any = None) -> tuple[Any, State]:
        """New params and state. `lr` overrides the optimiser's own, and may be traced."""
        with blame(type(self).__name__):
            lr = self.lr if lr is None else lr
            if not isinstance(lr, Tensor | np.ndarray) or lr.shape:
                _check_range("lr", lr)
                lr = float(lr)
            # The rate is an input, so optimisers that differ only in that share a plan.
            result: tuple[Any, State] = _update(replace(self, lr=0), params, grads, state, lr)
        return result


def _blank(memory: str, w: Any) -> Tensor | None:
    if w is None:
        return None
    return zeros((), dtype=dtypes.INT64) if memory == UPDATES else zeros_like(floating(w))


@jit(static_argnames="rule")  # type: ignore[untyped-decorator]
def _update(rule: _Optimiser, params: Any, grads: Any, state: State, lr: Any) -> tuple[Any, State]:
    names = rule._memories
    if not isinstance(state, dict) or state.keys() != {"step", *names}:
        raise ArgumentError(
            f"the state must be a dict with the keys {['step', *names]}, as `init` gives it"
        )
    weights, structure = trees.flatten(params)
    given = {"grads": grads} | {f"state[{name!r}]": state[name] for name in names}
    columns, rows = [trees.leaves_like(structure, tree, role) for role, tree in given.items()], []
    for path, w, grad, *memories in zip(trees.paths(structure, ""), weights, *columns, strict=True):
        if w is not None and grad is not None:
            _check_fit(path, as_tensor(w), dict(zip(given, (grad, *memories), strict=True)))
            wide = floating(w)
            rate = cast(lr, wide.dtype) if hasattr(lr, "dtype") else lr
            moved, *memories = rule._moved(
                wide, cast(grad, wide.dtype), rate, *map(as_tensor, memories)
            )
            w, memories = cast(moved, as_tensor(w).dtype), list(map(_flushed, memories))
        rows.append((w, *memories))
    params, *kept = (
        trees.unflatten(structure, [row[n] for row in rows]) for n in range(len(given))
    )
    return params, {"step": state["step"] + 1, **dict(zip(names, kept, strict=True))}


def _flushed(memory: Tensor) -> Tensor:
    """Without a gradient it decays to a subnormal number and stays there, slowing every step."""
    if not dtypes.is_float(memory.dtype):
        return memory
    return where(abs(memory) < finfo(memory.dtype).smallest_normal, 0, memory)


def _check_fit(path: str, w: Tensor, others: dict[str, Any]) -> None:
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
    def _memories(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _moved(self, w: Tensor, grad: Tensor, lr: Any, *memories: Tensor) -> tuple[Tensor, ...]:
        if self.weight_decay:
            grad = w * float(self.weight_decay) + grad
        if not self.momentum:
            return (w - grad * lr,)
        velocity = memories[0] * float(self.momentum) + grad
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
    def _memories(self) -> tuple[str, ...]:
        return "mean", "mean_square", UPDATES

    def _moved(self, w: Tensor, grad: Tensor, lr: Any, *memories: Tensor) -> tuple[Tensor, ...]:
        (first, second), updates = self.betas, memories[2] + 1
        count = astype(updates, w.dtype)
        mean = memories[0] * first + grad * (1 - first)
        square = memories[1] * second + grad * grad * (1 - second)
        # 1 - beta**count, without the cancellation.
        seen = [-expm1(count * (math.log(beta) if beta else -math.inf)) for beta in self.betas]
        spread = sqrt(square) * (1 / sqrt(seen[1])) + float(self.eps)
        return (
            w * (1 - lr * float(self.weight_decay)) - mean * (lr / seen[0]) / spread,
            mean,
            square,
            updates,
        )
