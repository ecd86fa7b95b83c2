"""A user's function, applied to each element."""

import functools
from collections.abc import Callable
from typing import Any

from strida.array.arranging import copy
from strida.array.tensor import Tensor, as_tensor
from strida.array.views import broadcast_to
from strida.core import shapes
from strida.core.dtypes import PYTHON_NUMBERS
from strida.core.errors import blame

__all__ = ["elementwise"]


def elementwise(f: Callable[..., Any]) -> Callable[..., Tensor]:
    """f over any number of arrays, which broadcast. The result is in new memory.

    f is written for single numbers, with operators and strida's functions; `where` replaces `if`.
    """

    @functools.wraps(f)
    def mapped(*arrays: Any) -> Tensor:
        with blame("elementwise"):
            inputs = [x if type(x) in PYTHON_NUMBERS else as_tensor(x) for x in arrays]
            shape = shapes.broadcast(*(x.shape for x in inputs if isinstance(x, Tensor)))
            result = as_tensor(f(*inputs))
            is_new = not result.is_view and not any(result is x for x in inputs)
            return result if is_new and result.shape == shape else copy(broadcast_to(result, shape))

    return mapped
