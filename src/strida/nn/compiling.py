"""Makes a function of several operators one program, unless it is part of a larger one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from strida.tensor.eager import composite
from strida.tensor.symbolic import any_symbolic, plain
from strida.tensor.tensor import as_tensor
from strida.transforms.jit import jit

F = TypeVar("F", bound=Callable[..., Any])


def compiled(*arrays: str) -> Callable[[F], F]:
    """The named parameters come first, and are arrays or None. All the others are static."""

    def decorate(f: F) -> F:
        options = [name for name in inspect.signature(f).parameters if name not in arrays]
        whole = jit(f, static_argnames=options)

        @composite
        @functools.wraps(f)
        def call(*given: Any, **named: Any) -> Any:
            tensors = [x if x is None else as_tensor(x) for x in given[: len(arrays)]]
            for name in named.keys() & arrays:
                named[name] = None if named[name] is None else as_tensor(named[name])
            if any_symbolic([*tensors, *named.values()]):
                return f(*tensors, *given[len(arrays) :], **named)
            named = {name: x if name in arrays else plain(x) for name, x in named.items()}
            return whole(*tensors, *plain(given[len(arrays) :]), **named)

        return cast(F, call)

    return decorate
