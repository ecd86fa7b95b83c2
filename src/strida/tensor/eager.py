"""Runs the operators that NumPy has.

A tiny call must not pay for checks, so NumPy's function is tried first. Only when it refuses does
the operator's shape rule run, to say why in strida's words.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from numpy import asarray  # A look-up in `np` takes as long as this call.

from strida.core.dims.scope import OPEN_TRACES
from strida.core.dtypes import PYTHON_NUMBERS
from strida.core.errors import (
    NUMPY_ERRORS,
    ArgumentError,
    StridaError,
    blame,
    name_culprit,
    rename_culprit,
    translated,
)
from strida.core.spec import Spec
from strida.ops.attributes import MemoryOrder
from strida.ops.definition import received
from strida.ops.registry import ArrayOperator
from strida.tensor import on_device
from strida.tensor.devices import CPU
from strida.tensor.operands import as_tensors
from strida.tensor.symbolic import Symbolic, any_symbolic, plain, record, with_extents_traced
from strida.tensor.tensor import Results, Tensor, as_array, as_results, is_stored, wrap, wrap_view

P = ParamSpec("P")
R = TypeVar("R")


def compute(operator: ArrayOperator, x: object, *options: object) -> Tensor:
    """Apply an operator with one input and one result."""
    if type(x) is Tensor and (host := x._host) is not None and not OPEN_TRACES:
        try:
            result = asarray(operator.function(host, *options))
        except NUMPY_ERRORS:
            pass
        else:
            return wrap_view(result, x) if operator.is_view else wrap(result)
    tensor: Tensor = compute_all(operator, (x,), *options)
    return tensor


def compute_view(operator: ArrayOperator, x: object, option: object) -> Tensor:
    """The same for a view with one option. It is quicker, since it passes no `*options`."""
    if type(x) is Tensor and (host := x._host) is not None and not OPEN_TRACES:
        try:
            return wrap_view(asarray(operator.function(host, option)), x)
        except NUMPY_ERRORS:
            pass
    tensor: Tensor = compute_all(operator, (x,), option)
    return tensor


def compute_all(operator: ArrayOperator, inputs: Sequence[object], *options: object) -> Any:
    """Apply any operator. The result is a tensor, or a tuple if the operator has several."""
    arrays: list[object] = []
    if OPEN_TRACES:
        inputs = with_extents_traced(inputs, options)
    try:
        for x in inputs:
            if not isinstance(x, Tensor):
                arrays.append(_operand(operator, x, inputs))
            elif x._host is None:  # It is symbolic or stored.
                break
            else:
                arrays.append(x._host)
        else:
            if operator.is_variadic:
                return _wrapped(operator.function(arrays, *options), operator, inputs)
            return _wrapped(operator.function(*arrays, *options), operator, inputs)
    except NUMPY_ERRORS as error:
        if isinstance(error, MemoryError) and CPU.free_pooled_blocks():
            return compute_all(operator, inputs, *options)
        if any(type(option) is list for option in options):
            frozen = (tuple(option) if type(option) is list else option for option in options)
            return compute_all(operator, inputs, *frozen)
        cause = explained(error, operator, arrays, options) if len(arrays) == len(inputs) else error
        raise name_culprit(translated(cause), operator.name) from None
    if any_symbolic(inputs):
        return record(operator, inputs, operator.record(*options))
    return _compute_stored(operator, inputs, options)


def _compute_stored(
    operator: ArrayOperator, inputs: Sequence[object], options: tuple[object, ...]
) -> Results:
    """A view needs no data. Otherwise it is a program on a GPU, and NumPy's work on the host."""
    with blame(operator.name):
        attributes, x = operator.record(*plain(options)), inputs[0]
        view = x._view if isinstance(x, Tensor) else None
        if (
            view is not None
            and (viewed := on_device.viewed(operator, view, attributes)) is not None
        ):
            return viewed
        device = on_device.device_for(operator.name, inputs)
        if not device.is_host:
            tensors = as_tensors(operator, inputs)
            if isinstance(attributes, MemoryOrder):
                return _dense_copy(operator, tensors[0], attributes)
            return as_results(on_device.run(operator.name, tensors, attributes, device))
    on_host = [wrap(as_array(x)) if is_stored(x) else x for x in inputs]
    results: Results = compute_all(operator, on_host, *attributes)
    return fresh(results) if isinstance(results, Tensor) and operator.name == "reshape" else results


def _dense_copy(operator: ArrayOperator, x: Tensor, attributes: MemoryOrder) -> Tensor:
    operator.infer([Spec(x.shape, x.dtype)], attributes)
    axes = tuple(range(x.ndim))
    return on_device.dense_copy(x, x.device, axes[::-1] if attributes.order == "F" else axes)


def _wrapped(result: object, operator: ArrayOperator, inputs: Sequence[object]) -> Results:
    if isinstance(result, tuple):
        return tuple([wrap(asarray(part)) for part in result])
    if operator.is_view and isinstance(inputs[0], Tensor):
        return wrap_view(asarray(result), inputs[0])
    return wrap(asarray(result), operator.is_view)


def _operand(operator: ArrayOperator, value: object, inputs: Sequence[object]) -> object:
    """A Python number stays weakly typed if there is an array whose type it can take."""
    if type(value) in PYTHON_NUMBERS and operator.is_elementwise:
        for other in inputs:
            if type(other) not in PYTHON_NUMBERS:
                return value
    return as_array(value)


def explained(
    error: Exception, operator: ArrayOperator, arrays: Sequence[object], options: tuple[object, ...]
) -> StridaError:
    specs = [Spec(array.shape, array.dtype) for array in map(asarray, arrays)]
    if isinstance(error, OverflowError):
        return translated(error)
    try:
        operator.infer(specs, operator.record(*options))
    except StridaError as reason:
        return reason
    if type(error) is ValueError and operator.is_elementwise:  # The shapes fit, so it is a value.
        return ArgumentError(str(error))
    return translated(error, received(specs))


def fresh(result: Tensor) -> Tensor:
    """For a view of an array that the caller never sees."""
    if not isinstance(result, Symbolic):
        result._is_view = False
    return result


def composite(function: Callable[P, R]) -> Callable[P, R]:
    """For a function made of other operators: its errors carry its own name."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            return function(*arguments, **options)
        except StridaError as error:
            raise rename_culprit(error, function.__name__.lstrip("_")) from None

    return call
