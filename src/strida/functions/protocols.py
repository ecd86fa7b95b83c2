"""How NumPy, pickle and libraries built on the Array API standard see a tensor."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.core.errors import NUMPY_ERRORS, ArgumentError, name_culprit, translated
from strida.core.masks import refuse_masked
from strida.functions.creation import asarray
from strida.functions.info import VERSIONS
from strida.ops.elementwise import OPERATORS
from strida.ops.products import MATMUL
from strida.tensor.eager import compute_all
from strida.tensor.on_device import any_stored
from strida.tensor.symbolic import any_symbolic
from strida.tensor.tensor import Tensor, wrap

OPERATORS_BY_UFUNC = {op.function: op for op in OPERATORS.values()} | {np.matmul: MATMUL}
# What PyTorch calls for its augmented assignments.
TORCH_IN_PLACE = frozenset([
    "add_", "sub_", "mul_", "div_", "floor_divide_", "remainder_", "pow_", "__iand__", "__ior__",
    "__ixor__", "__ilshift__", "__irshift__", "__idiv__",
])  # fmt: skip
# NumPy's functions that write into their first argument.
NUMPY_WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


def array_namespace(api_version: str | None) -> ModuleType:
    if api_version is not None:
        shapes.one_of(api_version, VERSIONS, "api_version")
    return sys.modules["strida"]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.__array__()
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_unwrapped, value))
    if isinstance(value, dict):
        return {key: _unwrapped(item) for key, item in value.items()}
    return value


def _wrapped(result: Any, out: object) -> object:
    if out is not None:
        return out
    is_plain = type(result) is np.ndarray or isinstance(result, np.generic)
    return wrap(np.asarray(result)) if is_plain and dtypes.is_supported(result.dtype) else result


def array_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[object], options: Mapping[str, Any]
) -> object:
    """`np.exp(x)` and `ndarray + x` give tensors."""
    if (
        (any_symbolic(inputs) or any_stored(inputs))
        and ufunc in OPERATORS_BY_UFUNC
        and method == "__call__"
        and not options
    ):
        return compute_all(OPERATORS_BY_UFUNC[ufunc], inputs)
    try:
        targets = inputs[:1] if method == "at" else options.get("out", ())
        if targets and any(isinstance(target, Tensor) for target in targets):
            refuse_masked([*inputs, *options.values()])
        for value in inputs:
            if type(value) in (list, tuple):  # NumPy would drop the masks of its items.
                refuse_masked(value)
        results = getattr(ufunc, method)(*_unwrapped(inputs), **_unwrapped(options))
    except NUMPY_ERRORS as error:
        raise name_culprit(translated(error), ufunc.__name__) from None
    if isinstance(results, tuple):
        return tuple(map(_wrapped, results, options.get("out", [None] * len(results))))
    return _wrapped(results, options.get("out", [None])[0])


def array_function(
    function: Callable[..., object], arguments: Sequence[object], options: Mapping[str, object]
) -> object:
    """NumPy's other functions see a tensor's memory as an ndarray, and give what they give."""
    target = arguments[0] if arguments and function in NUMPY_WRITERS else options.get("out")
    if isinstance(target, Tensor):
        refuse_masked([*arguments, *options.values()])
    # Past the dispatch, or a tensor inside some other container would lead back here.
    direct = getattr(function, "_implementation", function)
    return direct(*_unwrapped(arguments), **_unwrapped(options))


def torch_function(
    function: Callable[..., object], arguments: Sequence[object], options: Mapping[str, object]
) -> object:
    """Lets `t += x` write into PyTorch's tensor t. Python would otherwise bind t to `t + x`."""
    torch, name = sys.modules["torch"], function.__name__
    if name in TORCH_IN_PLACE and not isinstance(arguments[0], Tensor):
        if any_symbolic(arguments):  # PyTorch would swallow a TracingError, which is a TypeError.
            raise ArgumentError("cannot write a traced value into a PyTorch tensor; use t = t + x")
        # A copy has no negative strides, and does not overlap the target.
        arguments = [torch.from_dlpack(x.copy()) if isinstance(x, Tensor) else x for x in arguments]
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **options)


def reduce_for_pickle(x: Tensor) -> tuple[Callable[..., Tensor], tuple[Array]]:
    """A pickle names only `strida.asarray` and a NumPy array, so any later version can load it."""
    return asarray, (x.__array__(copy=None if x._view is None else True),)


asarray.__module__ = "strida"  # Which is where pickle then looks for it.
