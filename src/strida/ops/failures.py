"""Running a reference in a kernel's place, or to learn why the kernel refused its data."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from strida.core.dtypes import Array
from strida.core.errors import NUMPY_ERRORS, ArgumentError, DeviceError, translated
from strida.ops import registry
from strida.ops.attributes import Attributes


def run_reference(name: str, inputs: Sequence[Array], attributes: Attributes) -> tuple[Array, ...]:
    """As quiet as a kernel, and with NumPy's errors as strida's own."""
    operator = registry.get(name)
    if not isinstance(operator, registry.ArrayOperator):
        return operator.reference(inputs, attributes)
    try:
        with np.errstate(all="ignore"):
            return operator.reference(inputs, attributes)
    except NUMPY_ERRORS as error:
        is_about_a_value = type(error) is ValueError and operator.is_elementwise
        raise ArgumentError(str(error)) if is_about_a_value else translated(error) from None


def explain_failure(name: str, inputs: Sequence[Array], attributes: Attributes) -> NoReturn:
    """A kernel only says that its data is at fault. The reference raises an error that says how."""
    run_reference(name, inputs, attributes)
    raise DeviceError("an index is out of range, or an input changed while it was being read")
