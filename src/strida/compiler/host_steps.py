"""The steps of a program that Python runs: NumPy references, branches and loops."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from strida.compiler.copying import copy_into
from strida.compiler.lowering.layout import Place
from strida.compiler.lowering.steps import Step
from strida.core.device import Device, DeviceArray
from strida.core.dtypes import Array
from strida.core.errors import blame
from strida.kernel.lang.calling import NO_ARRAY
from strida.ops.failures import explain_failure, run_reference


class HostStep:
    """A branch or loop is given its compiled `subgraphs`, and its data stays on the device."""

    def __init__(self, step: Step, device: Device, subgraphs: Sequence[Any]) -> None:
        self.step, self.device, self.subgraphs = step, device, subgraphs
        sizes = [inner.for_dense_inputs().arena_bytes for inner in subgraphs]
        self.arena_bytes: int = max(sizes, default=0)

    def __call__(self, arrays: tuple[Any, ...]) -> None:
        device, (op, read, _, attributes) = self.device, self.step.problem
        views = [_view(place, device, arrays) for place in self.step.places]
        inputs, outputs = views[: len(read)], views[len(read) :]
        with blame(op):
            if self.subgraphs:
                compiled = (*self.subgraphs, *attributes[len(self.subgraphs) :])
                results = run_reference(op, inputs, compiled)
            else:
                made = run_reference(op, [_readable(x, device) for x in inputs], attributes)
                results = tuple(map(device.from_host, made))
        for output, result in zip(outputs, results, strict=True):
            copy_into(device, output, result)


def explain(step: Step, device: Device, arrays: tuple[Any, ...]) -> None:
    """Raise the error for a step whose kernel found its data at fault."""
    op, read, _, attributes = step.problem
    inputs = [_readable(_view(p, device, arrays), device) for p in step.places[: len(read)]]
    with blame(op):
        explain_failure(op, inputs, attributes)


def _readable(view: Any, device: Device) -> Array:
    array = device.to_host(view)
    array.flags.writeable = False
    return array


def _view(place: Place, device: Device, arrays: tuple[Any, ...]) -> Any:
    (array, offset), strided = place.binding, place.strided
    if 0 in strided.shape:
        return device.allocator(strided)()
    if not device.is_host:
        return DeviceArray.of(arrays[array].memory, arrays[array].offset + offset, strided)
    owner = place.buffer.value if array == NO_ARRAY else arrays[array]
    interface = {
        "version": 3,
        "data": (offset + (0 if array == NO_ARRAY else arrays[array].ctypes.data), False),
        "shape": strided.shape,
        "strides": strided.byte_strides,
        "typestr": f"|V{strided.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(
        strided.dtype
    )
