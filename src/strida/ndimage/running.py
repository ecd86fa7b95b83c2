"""Runs a filter on any kind of array, and gives the result in the same kind."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from strida.chunked import lazy
from strida.chunked.labelled import is_labelled
from strida.core import dtypes
from strida.core.dtypes import Array, DType, Number
from strida.core.errors import ArgumentError, DTypeError, StridaError, rename_culprit
from strida.ndimage.arguments import FilterError
from strida.ops import registry
from strida.ops.filtering import Filtering, Window
from strida.tensor.blocks import run_block
from strida.tensor.dispatch import emit
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor, as_tensor

P = ParamSpec("P")


def public(function: Callable[P, Any]) -> Callable[P, Any]:
    """The function gets a tensor or a Dask array as `input`, and a type or None as `output`."""
    place = list(inspect.signature(function).parameters).index("output")

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not arguments and "input" not in options:
            return function(*arguments, **options)  # Python names what is missing.
        values = list(arguments or [options.pop("input")])
        given, output = values[0], values[place] if len(values) > place else options.get("output")
        try:
            values[0] = x = unwrapped(given)
            dtype = _type_of(output, x)
            if len(values) > place:
                values[place] = dtype
            else:
                options["output"] = dtype
            return _like(given, function(*values, **options), output)
        except StridaError as error:
            raise rename_culprit(error, function.__name__) from None

    return call


def _is_array(output: object) -> bool:
    return hasattr(output, "shape") and not isinstance(output, type | np.dtype)


def unwrapped(given: Any) -> Any:
    x = given.data if is_labelled(given) else given
    return x if lazy.is_lazy(x) or isinstance(x, Symbolic) else as_tensor(x)


def _type_of(output: Any, x: Any) -> DType | None:
    if output is None:
        return None
    if _is_array(output):
        if tuple(output.shape) != tuple(x.shape):
            raise FilterError(f"output has the shape {output.shape}, but the input has {x.shape}")
        if lazy.is_lazy(x) or lazy.is_lazy(output):
            raise ArgumentError("a lazy result cannot be written into an array; give output a type")
        if isinstance(output, np.ndarray) and not output.flags.writeable:
            raise ArgumentError("output is read-only")
    try:
        dtype = np.dtype(output.dtype if _is_array(output) else output)
    except TypeError as error:
        raise DTypeError(f"output is neither an array nor a type: {error}") from None
    if dtype.name not in dtypes.ALL:
        raise FilterError(f"output must have a numeric type, not {dtype}")
    return own_type(dtype)


def _like(given: Any, result: Any, output: Any) -> Any:
    if output is not None and result.dtype.kind == "c" and _type_of(output, result).kind != "c":  # type: ignore[union-attr]
        if _is_array(output):
            raise FilterError(f"output must have a complex type, not {output.dtype}")
        warnings.warn("promoting specified output dtype to complex", stacklevel=3)
    if _is_array(output):
        output[...] = result if isinstance(output, Tensor | Symbolic) else np.asarray(result)
        return output
    data = given.data if is_labelled(given) else given
    if not (isinstance(data, Tensor | Symbolic) or lazy.is_lazy(data)):
        result = np.asarray(result)
    return given.copy(data=result) if is_labelled(given) else result


def converted(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def own_type(x: Any) -> DType:
    """In this machine's byte order. It takes an array or a type."""
    native: DType = np.dtype(getattr(x, "dtype", x).name)
    return native


def refuse_complex(*types: DType | None) -> None:
    if any(dtype is not None and dtype.kind == "c" for dtype in types):
        raise DTypeError("complex numbers have no order")


def selected(
    x: Any,
    reducer: str,
    windows: Sequence[Window],
    modes: tuple[str, ...],
    cval: Number,
    rank: int = 0,
) -> Any:
    """An extreme or a rank. It is in float64 if x's type cannot hold the border's value."""
    cval = dtypes.as_number(cval, "cval") if "constant" in modes else 0
    try:
        cval = dtypes.held_as(cval, x.dtype, "cval")
    except DTypeError:
        x = x.astype(dtypes.FLOAT64)
    return filtered(x, Filtering(reducer, tuple(windows), modes, cval, own_type(x), rank))


def filtered(x: Any, filtering: Filtering) -> Any:
    if not filtering.windows:
        return x.astype(filtering.dtype) if x.dtype != filtering.dtype else x.copy()
    if not x.ndim:
        windows = tuple(w._replace(shape=(1,), before=(0,)) for w in filtering.windows)
        return filtered(x[None], filtering._replace(windows=windows, modes=("nearest",)))[0, ...]
    if filtering.dtype == dtypes.BOOL and not filtering.selects:
        return filtered(x, filtering._replace(dtype=np.dtype("uint8"))).astype(dtypes.BOOL)
    return _lazily(x, filtering) if lazy.is_lazy(x) else emit("filter", [x], filtering)


def _lazily(x: Any, filtering: Filtering) -> Any:
    """Each block gets a halo from its neighbours, so the mode shows only at the array's edges."""
    registry.get("filter").infer([spec := lazy.spec_of(x)], filtering)
    depths = {}
    for axis, margins in enumerate(filtering.margins):
        if 2 * max(margins) >= spec.shape[axis]:
            x = x.rechunk({axis: -1})
        depths[axis] = max(margins) if x.numblocks[axis] > 1 else 0
    edges = {n: "periodic" if mode == "wrap" else "none" for n, mode in enumerate(filtering.modes)}
    meta = np.empty((0,) * x.ndim, filtering.dtype)
    return x.map_overlap(functools.partial(_block, filtering), depths, edges, meta=meta)


def _block(filtering: Filtering, block: Array) -> Array:
    if not block.size:
        return np.empty(block.shape, filtering.dtype)
    return run_block("filter", [block], filtering)[0]
