"""Refuses a branch or a loop body that writes into an array from outside it.

Its Python code runs once, while it is traced, so the write would happen whether the branch is taken
or not, and however often the loop runs. The arrays are compared, since NumPy's writes are unseen.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from strida.core.errors import TracingError
from strida.transforms import objects
from strida.transforms.contents import checksum_of, elements, is_in_memory
from strida.transforms.scope import Scope


def without_outer_writes(f: Callable[..., Any], op: str) -> Callable[..., Any]:
    if _is_own(f):  # These write nothing, and may reach all the weights of a model.
        return f

    def checked(*arguments: object) -> Any:
        arrays = [x for x in Scope((f, arguments), f).arrays.values() if is_in_memory(x)]
        before = [checksum_of(elements(x)) for x in arrays]
        result = f(*arguments)
        if before != [checksum_of(elements(x)) for x in arrays]:
            raise TracingError(
                f"{op}: a traced function wrote into an array from outside it, which would happen "
                "just once, whatever the data; make a new array and return it"
            )
        return result

    return checked


def _is_own(f: Callable[..., Any]) -> bool:
    while isinstance(f := inspect.unwrap(f), functools.partial):
        f = f.func
    f = getattr(f, "__func__", f)
    return inspect.isfunction(f) and objects.package_of(f) == "strida"
