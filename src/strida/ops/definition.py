"""Declares an operator from a NumPy function, a shape rule and its derivatives."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from strida.core.dtypes import Array, DType
from strida.core.errors import NUMPY_ERRORS, DTypeError, translated
from strida.core.spec import Spec
from strida.ops import registry
from strida.ops.attributes import Attributes, NoAttributes
from strida.ops.derivatives import Derivative
from strida.ops.registry import ArrayOperator, NumpyFunction
from strida.ops.traits import Trait


def define(
    name: str,
    summary: str,
    function: NumpyFunction,
    infer: Callable[..., Spec | Sequence[Spec]],
    *gradient: Derivative,
    record: Callable[..., Attributes] = NoAttributes,
    traits: Sequence[Trait] = (),
    in_numpy: bool = True,
    is_variadic: bool = False,
) -> ArrayOperator:
    """The function and the shape rule take the inputs and then the fields of the record.

    Those of a variadic operator take all the inputs as one sequence.
    """

    def shape_rule(specs: Sequence[Spec], attributes: Attributes) -> tuple[Spec, ...]:
        try:
            results = infer(specs, *attributes) if is_variadic else infer(*specs, *attributes)
        except NUMPY_ERRORS as error:
            raise translated(error, received(specs)) from None
        return (results,) if isinstance(results, Spec) else tuple(results)

    def reference(arrays: Sequence[Array], attributes: Attributes) -> tuple[Array, ...]:
        inputs = [arrays] if is_variadic else arrays
        results = function(*inputs, *attributes)
        return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))

    operator = ArrayOperator(
        name, summary, shape_rule, reference, gradient, record, traits,
        function=function, in_numpy=in_numpy, is_variadic=is_variadic,
    )  # fmt: skip
    registry.add(operator)
    return operator


def received(specs: Sequence[Spec]) -> str:
    return f"it received {' and '.join(map(str, specs))}"


@functools.cache
def result_types(
    function: NumpyFunction, inputs: tuple[DType, ...], *options: object
) -> tuple[DType, ...]:
    """Found by trying the function on 1 x 1 matrices, so a rule cannot drift from eager results."""
    try:
        with np.errstate(all="ignore"):
            results = function(*(np.ones((1, 1), dtype) for dtype in inputs), *options)
    except TypeError:
        names = " and ".join(map(str, inputs))
        raise DTypeError(f"it is not defined for {names}; convert with astype") from None
    return tuple(result.dtype for result in (results if isinstance(results, tuple) else [results]))


def result_type(function: NumpyFunction, specs: Sequence[Spec], *options: object) -> DType:
    return result_types(function, tuple([spec.dtype for spec in specs]), *options)[0]
