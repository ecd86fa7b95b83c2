"""Optimisers, with PyTorch's formulas. They change nothing in place, so a step can be compiled."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from strida.array.arithmetic import expm1, sqrt, where
from strida.array.creation import zeros, zeros_like
from strida.array.tensor import Tensor, as_tensor
from strida.array.types import astype, cast, finfo, floating
from strida.core import dtypes
from strida.core.errors import ArgumentError, DTypeError, ShapeError, blame
from strida.transforms import trees
from strida.transforms.jit import jit

__all__ = ["SGD", "AdamW"]

State = dict[str, Any]  # The count of steps, and for each of `_memories` a tree like the params.


def _check_range(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise ArgumentError(f"{name} must be a number from 0{limit}, but got {value!r}")


class _Optimiser(ABC):
    lr: Any

    @property
    @abstractmethod
    def _memories(self) -> tuple[str, ...]:
        """The names of what it keeps for each weight."""

    @abstractmethod
    def _moved(
        self, w: Tensor, grad: Tensor, lr: Any, step: Tensor, *memories: Tensor
    ) -> tuple[Tensor, ...]:
        """One weight after this step, which counts from 1, and its new memories."""

    def init(self, params: Any) -> State:
        """The state before the first step. For the half types it is float32."""
        weights, structure = trees.flatten(params)
        state: State = {"step": zeros((), dtype=dtypes.INT64)}
        for name in self._memories:
            empty = [w if w is None else zeros_like(floating(w)) for w in weights]
            state[name] = trees.unflatten(structure, empty)
        return state

    def update(self, params: Any, grads: Any, state: State, lr: Any = None) -> tuple[Any, State]:
        """New params and state. `lr` overrides the optimiser's own, and may be traced."""
        with blame(type(self).__name__):
            if isinstance(lr, numbers.Real):
                _check_range("lr", lr)
                lr = float(lr)
            # Its own rate is an input too, so that optimisers with other rates share a plan.
            return _update(_Rule(self), params, grads, state, float(self.lr) if lr is None else lr)  # type: ignore[no-any-return]


class _Rule:
    """An optimiser as a static argument. It compares without its rate."""

    def __init__(self, optimiser: _Optimiser) -> None:
        self.moved, self.memories = optimiser._moved, optimiser._memories
        self._key = type(optimiser), *(v for k, v in vars(optimiser).items() if k != "lr")

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return bool(self._key == other._key)


@jit(static_argnames="rule")  # type: ignore[untyped-decorator]
def _update(rule: _Rule, params: Any, grads: Any, state: State, lr: Any) -> tuple[Any, State]:
    keys = ["step", *rule.memories]
    if not isinstance(state, dict) or state.keys() != set(keys):
        raise ArgumentError(f"the state must be a dict with the keys {keys}, as `init` gives it")
    weights, structure = trees.flatten(params)
    given = {"grads": grads} | {f"state[{name!r}]": state[name] for name in rule.memories}
    columns = [trees.leaves_like(structure, tree, role) for role, tree in given.items()]
    step, rows = state["step"] + 1, []
    for path, w, grad, *memories in zip(trees.paths(structure, ""), weights, *columns, strict=True):
        if w is None or grad is None:
            rows.append((w, *memories))
            continue
        w = as_tensor(w)
        _check_fit(path, w, dict(zip(given, (grad, *memories), strict=True)))
        wide = floating(w)
        rate = cast(lr, wide.dtype) if hasattr(lr, "dtype") else lr
        moved, *memories = rule.moved(wide, cast(grad, wide.dtype), rate, step, *memories)
        rows.append((cast(moved, w.dtype), *map(_flushed, memories)))
    params, *kept = (trees.unflatten(structure, [row[n] for row in rows]) for n in range(len(keys)))
    return params, dict(zip(keys, (step, *kept), strict=True))


def _flushed(memory: Tensor) -> Tensor:
    """Without a gradient it decays to a subnormal number and stays there, slowing every step."""
    return where(abs(memory) < finfo(memory.dtype).smallest_normal, 0, memory)


def _check_fit(path: str, w: Tensor, others: dict[str, Any]) -> None:
    if not dtypes.is_float(w.dtype):
        raise DTypeError(f"params{path} holds {w.dtype}, but only floats can be trained")
    for role, other in others.items():
        if (shape := as_tensor(other).shape) != w.shape:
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

    def _moved(
        self, w: Tensor, grad: Tensor, lr: Any, step: Tensor, *memories: Tensor
    ) -> tuple[Tensor, ...]:
        if self.weight_decay:
            grad = w * float(self.weight_decay) + grad
        if not self.momentum:
            return (w - grad * lr,)
        velocity = memories[0] * float(self.momentum) + grad
        return w - (
            velocity * float(self.momentum) + grad if self.nesterov else velocity
        ) * lr, velocity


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
        return "mean", "mean_square"

    def _moved(
        self, w: Tensor, grad: Tensor, lr: Any, step: Tensor, *memories: Tensor
    ) -> tuple[Tensor, ...]:
        (first, second), count = self.betas, astype(step, w.dtype)
        mean = memories[0] * first + grad * (1 - first)
        square = memories[1] * second + grad * grad * (1 - second)
        # 1 - beta**step, without the cancellation.
        seen = [-expm1(count * (math.log(beta) if beta else -math.inf)) for beta in self.betas]
        spread = sqrt(square) * (1 / sqrt(seen[1])) + float(self.eps)
        return (
            w * (1 - lr * float(self.weight_decay)) - mean * (lr / seen[0]) / spread,
            mean,
            square,
        )
