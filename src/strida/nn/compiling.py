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

    The named parameters are arrays or None. All the others are static.
    """

    def decorate(f: Callable[P, R]) -> Callable[P, R]:
        inline: Callable[..., R] = f
        parameters = list(inspect.signature(f).parameters)
        options = [name for name in parameters if name not in arrays]
        places = {n for n, name in enumerate(parameters) if name in arrays}
        jitted: Callable[..., R] = jit(f, static_argnames=options)

        @composite
        @functools.wraps(f)
        def call(*given: Any, **named: Any) -> R:
            values = [
                as_tensor(x) if n in places and x is not None else x for n, x in enumerate(given)
            ]
            for name in named.keys() & arrays:
                named[name] = None if named[name] is None else as_tensor(named[name])
            if any_symbolic([*(x for n, x in enumerate(values) if n in places), *named.values()]):
                return inline(*values, **named)
            values = [x if n in places else plain(x) for n, x in enumerate(values)]
            named = {name: x if name in arrays else plain(x) for name, x in named.items()}
            return jitted(*values, **named)

        return call

    return decorate
