"""Makes a function of several operators one program, unless it is part of a larger one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from strida.tensor.eager import composite
from strida.tensor.symbolic import any_symbolic, plain
from strida.tensor.tensor import as_tensor
from strida.transforms.jit import jit

P = ParamSpec("P")
R = TypeVar("R")


def compiled(*arrays: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function as `jit` does, or inline it when it is called inside a trace.

    The named parameters come first, and are arrays or None. All the others are static.
    """

    def decorate(f: Callable[P, R]) -> Callable[P, R]:
        inline: Callable[..., R] = f
        options = [name for name in inspect.signature(f).parameters if name not in arrays]
        jitted: Callable[..., R] = jit(f, static_argnames=options)

        @composite
        @functools.wraps(f)
        def call(*given: Any, **named: Any) -> R:
            tensors = [x if x is None else as_tensor(x) for x in given[: len(arrays)]]
            for name in named.keys() & arrays:
                named[name] = None if named[name] is None else as_tensor(named[name])
            if any_symbolic([*tensors, *named.values()]):
                return inline(*tensors, *given[len(arrays) :], **named)
            named = {name: x if name in arrays else plain(x) for name, x in named.items()}
            return jitted(*tensors, *plain(given[len(arrays) :]), **named)

        return call

    return decorate
