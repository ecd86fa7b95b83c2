"""Decides how an operator runs. There are three ways, and `emit` chooses among them.

1. In a trace, if any input is symbolic: `symbolic.record`.
2. In NumPy, if NumPy has the operator and the inputs are on the host: `eager.compute_all`.
3. As a program of one node: `apply` for a single kernel on the host, or else `on_device.run`.

A public function that knows its operator's kind calls `compute_all` or `apply` itself, and each of
them passes on the inputs that belong to another way. All that depends only on shapes, strides,
types and options (checking, planning, compiling) is cached, so a repeated `apply` is a look-up, an
allocation and a native call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strida import compiler, ops
from strida.chunked.lazy import is_lazy
from strida.core import dtypes
from strida.core.device import Run
from strida.core.dtypes import Array
from strida.core.errors import (
    ArgumentError,
    DTypeError,
    ShapeError,
    StridaError,
    TracingError,
    blame,
    name_culprit,
)
from strida.core.memo import memoized
from strida.core.pool_config import PoolConfig
from strida.core.spec import Strided
from strida.ops import traits
from strida.ops.attributes import Attributes
from strida.ops.failures import run_reference
from strida.ops.registry import ArrayOperator
from strida.tensor import on_device
from strida.tensor.blocks import pool_lazily
from strida.tensor.devices import CPU
from strida.tensor.eager import compute_all
from strida.tensor.memory import addressable, addressable_strided, is_addressable, overlap
from strida.tensor.symbolic import Symbolic, any_symbolic, record
from strida.tensor.tensor import (
    Results,
    Tensor,
    as_results,
    as_tensor,
    is_stored,
    read,
    wrap,
    writable,
)

# Checks a public function's options and returns the operator's attributes.
Parser: TypeAlias = Callable[..., Any]

REMEMBERED_CALLS = 1024


class PreparedCall(NamedTuple):
    """What all the calls of an operator with one signature and one set of options share."""

    run: Run
    allocators: tuple[Callable[[], Array], ...]
    outputs: tuple[Strided, ...]
    inputs: tuple[Strided, ...]
    attributes: Attributes
    copies_inputs: bool  # Because kernels cannot address them as they are.


def emit(name: str, inputs: Sequence[object], attributes: Attributes) -> Any:
    """Apply any operator. The result is a tensor, or a tuple if the operator has several."""
    operator = ops.get(name)
    if any_symbolic(inputs):
        return record(operator, inputs, attributes)
    if isinstance(operator, ArrayOperator) and operator.in_numpy:
        return compute_all(operator, inputs, *attributes)
    if name in traits.NEEDS_PROGRAM:
        with blame(name):
            tensors = list(map(as_tensor, inputs))
            return as_results(
                on_device.run(name, tensors, attributes, on_device.common_device(tensors))
            )
    return apply(name, inputs, _unchanged, (attributes,))


def apply(
    name: str,
    inputs: Sequence[object],
    parse: Parser,
    options: tuple[object, ...],
    out: object = None,
    sync: bool = True,
) -> Any:
    """Run an operator as a program of one node, with the attributes `parse(*options)`.

    Tiny calls spend most of their time here, so the usual path is written out in one function.
    """
    try:
        arrays: tuple[Array, ...] = ()
        signature: tuple[Any, ...] = ()
        for value in inputs:
            if type(value) is np.ndarray:
                array = value
            elif type(value) is Tensor and value._host is not None:
                array = value._host
            elif any_symbolic(inputs):
                return _apply_traced(name, inputs, parse, options, out)
            elif is_stored(value):
                return _apply_stored(name, inputs, parse(*options), out, sync)
            elif is_lazy(value) and out is None and _has_fixed_window(pooling := parse(*options)):
                return pool_lazily(name, inputs, pooling)
            else:
                array = read(value)
            arrays += (array,)
            signature += (array.shape, array.dtype, array.strides)
        try:
            call = _prepared(name, parse, signature, *options)
        except StridaError:
            raise
        except TypeError:
            _refuse_traced(options)
            # Options such as lists cannot be a key, but the attributes parsed from them can.
            call = _prepared(name, _unchanged, signature, parse(*options))
        if call.copies_inputs:
            arrays = tuple(map(addressable, arrays))
        if out is not None or len(call.allocators) > 1:
            if on_device.any_stored(out if isinstance(out, tuple) else [out]):
                return _apply_stored(name, inputs, call.attributes, out, sync)
            return _run_into(name, call, arrays, out)
        result = call.allocators[0]()
        call.run(arrays + (result,))  # noqa: RUF005  (Unpacking is slower.)
        return wrap(result)
    except StridaError as error:
        raise name_culprit(error, name) from None


def _apply_traced(
    name: str, inputs: Sequence[object], parse: Parser, options: tuple[object, ...], out: object
) -> Results:
    _refuse_traced(options)
    if out is not None:
        raise TracingError("a traced result cannot be written into `out`; use what is returned")
    results: Results = record(ops.get(name), inputs, parse(*options))
    return results


def _has_fixed_window(attributes: Attributes) -> bool:
    return isinstance(getattr(attributes, "config", None), PoolConfig)


def _apply_stored(
    name: str, inputs: Sequence[object], attributes: Attributes, out: object, sync: bool
) -> Results:
    """Results are made apart, and then copied into `out`."""
    tensors, given = list(map(as_tensor, inputs)), _given(out)
    device = on_device.common_device([*tensors, *given])
    if not device.is_host:
        results = on_device.run(name, tensors, attributes, device, sync)
    else:
        made = apply(
            name, [on_device.on_device(x, CPU, sync) for x in tensors], _unchanged, (attributes,)
        )
        results = list(made) if isinstance(made, tuple) else [made]
    _check_count(given, results)
    for value, result in zip(given, results, strict=False):
        _check_spec(as_tensor(value), result)
    for n, (value, result) in enumerate(zip(given, results, strict=False)):
        if isinstance(value, Tensor) and value._view is not None:
            on_device.overwrite(value._view, result, sync)
        else:
            writable(value, "out")[...] = result._array
        results[n] = as_tensor(value)
    return as_results(results)


def _given(out: object) -> tuple[object, ...]:
    return out if isinstance(out, tuple) else () if out is None else (out,)


def _check_count(given: Sequence[object], results: Sequence[object]) -> None:
    if len(given) > len(results):
        raise ArgumentError(f"out has {len(given)} arrays for {len(results)} results")


def _check_spec(out: Tensor | Array, result: Tensor | Strided) -> None:
    if out.shape != result.shape:
        raise ShapeError(f"out has shape {out.shape}, but the result has {result.shape}")
    if out.dtype != result.dtype:
        raise DTypeError(f"out has type {out.dtype}, but the result has {result.dtype}")


def _refuse_traced(option: object) -> None:
    if isinstance(option, Symbolic):
        read(option)  # Which says what to do.
    elif isinstance(option, tuple | list):
        for item in option:
            _refuse_traced(item)


def _unchanged(attributes: Attributes) -> Attributes:
    return attributes


def _prepare(name: str, parse: Parser, signature: tuple[Any, ...], *options: Any) -> PreparedCall:
    given = [signature[start : start + 3] for start in range(0, len(signature), 3)]
    inputs = tuple(addressable_strided(*each) for each in given)
    attributes = parse(*options)
    specs = ops.get(name).infer([tensor.spec for tensor in inputs], attributes)
    for tensor in inputs:  # A shape rule that follows NumPy would let objects through.
        dtypes.require(tensor.dtype, dtypes.ALL, "an input")
    order = inputs[0].memory_order() if CPU.has_kernel(name) else None
    outputs = tuple(Strided.dense(spec, order or tuple(range(spec.ndim))) for spec in specs)
    allocators = tuple(CPU.allocator(output) for output in outputs)
    copies = not all(is_addressable(dtype, strides) for _, dtype, strides in given)
    return PreparedCall(
        _runner(name, inputs, outputs, attributes), allocators, outputs, inputs, attributes, copies
    )


# `typed` keeps a refused option, such as window=True, from matching the entry for window=1.
_prepared = memoized(REMEMBERED_CALLS, typed=True)(_prepare)


@memoized(REMEMBERED_CALLS)
def _runner(
    name: str, inputs: tuple[Strided, ...], outputs: tuple[Strided, ...], attributes: Attributes
) -> Run:
    if not any(tensor.spec.nbytes for tensor in inputs + outputs):
        return lambda arrays: None
    if CPU.has_kernel(name):
        return compiler.compile_kernel(CPU, name, inputs, outputs, attributes)
    return functools.partial(_host_step, name, attributes, len(inputs))


def _host_step(name: str, attributes: Attributes, inputs: int, arrays: tuple[Array, ...]) -> None:
    results = run_reference(name, arrays[:inputs], attributes)
    for output, result in zip(arrays[inputs:], results, strict=True):
        output[...] = result


def _run_into(name: str, call: PreparedCall, arrays: tuple[Array, ...], out: object) -> Results:
    """Write the first results into `out`, which is None, one array or a tuple of them."""
    _check_count(given := _given(out), call.outputs)
    results: tuple[Array, ...] = ()
    for value, expected in zip(given, call.outputs, strict=False):
        results += (_checked_out(value, expected, arrays + results),)
    results += tuple(allocate() for allocate in call.allocators[len(given) :])
    outputs = tuple(map(Strided.of, results[: len(given)])) + call.outputs[len(given) :]
    _runner(name, call.inputs, outputs, call.attributes)(arrays + results)
    tensors = [wrap(result.view()) for result in results]
    for position, value in enumerate(given):
        if isinstance(value, Tensor):
            tensors[position] = value
    return as_results(tensors)


def _checked_out(value: object, expected: Strided, others: tuple[Array, ...]) -> Array:
    array = writable(value, "out")
    _check_spec(array, expected)
    if not is_addressable(array.dtype, array.strides):
        raise ArgumentError(f"out has byte strides {array.strides}, which are not whole elements")
    if Strided.of(array).may_overlap_itself():
        raise ArgumentError(f"out has byte strides {array.strides}, so it may overlap itself")
    if any(overlap(array, other) for other in others):
        raise ArgumentError("out overlaps an input or another result; give it memory of its own")
    return array
