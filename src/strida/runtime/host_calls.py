"""What Python does for a running program: NumPy references, and explaining a kernel's failure."""

from collections.abc import Callable
from typing import NoReturn, TypeAlias

from strida.core.device import AnyArray, Device
from strida.core.dtypes import Array
from strida.core.errors import blame
from strida.ops.failures import explain_failure, run_reference
from strida.runtime.program import Operand, Operation

# Gives the array that an operand stands for at this point of the run.
View: TypeAlias = Callable[[Operand], AnyArray]


def results_of(operation: Operation, device: Device, view: View) -> tuple[Array, ...]:
    with blame(operation.op):
        return run_reference(operation.op, _inputs(operation, device, view), operation.attributes)


def explain(operation: Operation, device: Device, view: View) -> NoReturn:
    """Raise the error for an operation whose kernel found its data at fault."""
    with blame(operation.op):
        explain_failure(operation.op, _inputs(operation, device, view), operation.attributes)


def _inputs(operation: Operation, device: Device, view: View) -> list[Array]:
    arrays = [device.to_host(view(operand)) for operand in operation.inputs]
    for array in arrays:
        array.flags.writeable = False
    return arrays
