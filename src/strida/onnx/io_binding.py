"""onnxruntime's `IOBinding`: the memory that a session's runs read and write."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from strida.core.device import Device
from strida.core.dtypes import Array
from strida.core.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    ShapeError,
    blame,
    name_culprit,
)
from strida.core.shapes import along
from strida.onnx.cache_buffers import STEPS_AXIS
from strida.onnx.memory_info import OrtDevice, device_named
from strida.onnx.ort_value import Content, Dense, ElementType, OrtValue, Span
from strida.tensor.devices import CPU
from strida.tensor.tensor import ArrayLike

if TYPE_CHECKING:
    from strida.onnx.session import InferenceSession


@dataclass
class _Output:
    device: Device
    value: OrtValue | None = None  # The caller's buffer, or else the latest result.
    is_callers: bool = False

    def takes(self, result: Content) -> bool:
        """Whether the result goes into the present value. The caller's buffer has to take it."""
        if self.value is None or not self.value.is_tensor():
            return False
        buffer = self.value._dense
        if result is None or isinstance(result, list):
            if self.is_callers:
                raise DTypeError("it is not a tensor, so it cannot be written into a buffer")
            return False
        is_scalar = self.is_callers and (result.shape, buffer.shape) == ((), (1,))
        fits = (is_scalar or result.shape == buffer.shape) and result.dtype == buffer.dtype
        if self.is_callers and not fits:
            raise (ShapeError if result.dtype == buffer.dtype else DTypeError)(
                f"it is {result.dtype} {result.shape}, but its buffer is "
                f"{buffer.dtype} {buffer.shape}"
            )
        return fits


class IOBinding:
    """It keeps bound arrays and values alive, but not the memory behind a raw pointer."""

    def __init__(self, session: "InferenceSession") -> None:
        self._engine = session._strida_engine
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, _Output] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        with blame(f"input {name!r}"):
            value = OrtValue.ortvalue_from_numpy(arr_on_cpu)
        self.bind_ortvalue_input(name, value)

    def bind_input(
        self,
        name: str,
        device_type: str | OrtDevice,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        with blame(f"input {name!r}"):
            device = device_named(device_type, device_id)
            value = OrtValue._at_address(buffer_ptr, shape, element_type, device)
        self.bind_ortvalue_input(name, value)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._engine.check_input_name(name)
        with blame(f"input {name!r}"):
            self._check_device(_required(ortvalue)._device)
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, the run allocates the output on that device."""
        self._engine.check_output_names([name])
        with blame(f"output {name!r}"):
            self._check_device(device := device_named(device_type, device_id))
            if buffer_ptr is None:
                self._outputs[name] = _Output(device)
                return
            if element_type is None or shape is None:
                raise ArgumentError("a buffer_ptr needs an element_type and a shape")
            value = OrtValue._at_address(buffer_ptr, shape, element_type, device)
        self.bind_ortvalue_output(name, value)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._engine.check_output_names([name])
        with blame(f"output {name!r}"):
            self._check_device(_required(ortvalue)._device)
            ortvalue._require_writable()
            if ortvalue._is_copy:
                raise ArgumentError(
                    "its array would never get the result, since it is not contiguous or not in "
                    "native byte order, and the OrtValue holds a copy"
                )
        self._outputs[name] = _Output(ortvalue._device, ortvalue, is_callers=True)

    def _check_device(self, device: Device) -> None:
        own = self._engine.device
        if device is not CPU and device is not own:
            raise DeviceError(f"it is on {device.name}, but the session runs on {own.name}")

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        self._engine.device.wait()

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [output.value or OrtValue(None) for output in self._outputs.values()]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [_copied_to_host(value._content) for value in self.get_outputs()]

    def _run(self) -> None:
        """Nothing is written until every buffer is known to fit."""
        if not self._outputs:
            raise ArgumentError("no output is bound; call bind_output first")
        names, outputs = list(self._outputs), list(self._outputs.values())
        feeds = {name: value._content for name, value in self._inputs.items()}
        in_place, cropped = _updated_in_place(self._inputs, self._outputs), self._cache_buffers()
        engine = self._engine.with_cropped_caches() if cropped else self._engine

        def destinations(results: Sequence[Content]) -> list[Array | None]:
            # A program reads its inputs to the end, so what replaces one is copied afterwards.
            return [
                value.numpy() if value and value._device is CPU and name not in in_place else None
                for name, value in zip(names, self._takers(results, cropped), strict=True)
            ]

        devices = [output.device for output in outputs]
        results, written = engine.run_into(names, feeds, devices, destinations)
        takers = self._takers(results, cropped)
        for n, (output, taker, result) in enumerate(zip(outputs, takers, results, strict=True)):
            if taker is None:
                output.value = OrtValue(result)
            elif n not in written:
                taker._write(result)

    def _cache_buffers(self) -> dict[str, Dense]:
        """The buffers of the model's caches by output, if each is bound as its own input too."""
        if self._engine.hooks:
            return {}
        buffers = {}
        for output, fed in self._engine.cache_buffers.items():
            x, y = self._inputs.get(fed), self._outputs.get(output)
            if not (x and y and y.value and y.is_callers and x.is_tensor()):
                return {}
            if x._span != y.value._span or x.shape() != y.value.shape():
                return {}
            buffers[output] = y.value._dense
        return buffers

    def _takers(
        self, results: Sequence[Any], cropped: Mapping[str, Dense]
    ) -> list[OrtValue | None]:
        """For each result, the value that it goes into, or None if it becomes a new one."""
        takers = []
        for (name, output), result in zip(self._outputs.items(), results, strict=True):
            if name in cropped:
                used = cropped[name][along(STEPS_AXIS, slice(result.shape[STEPS_AXIS]))]
                output = _Output(output.device, OrtValue(used), is_callers=True)
            try:
                takers.append(output.value if output.takes(result) else None)
            except (DTypeError, ShapeError) as error:  # `blame` costs as much as a small run.
                raise name_culprit(error, f"output {name!r}") from None
        return takers


def _required(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise DTypeError(f"it must be an OrtValue, not a {type(value).__name__}")
    return value


def _copied_to_host(content: Content) -> Any:
    if isinstance(content, list):
        return list(map(_copied_to_host, content))
    return None if content is None else np.array(content)


def _updated_in_place(inputs: Mapping[str, OrtValue], outputs: Mapping[str, _Output]) -> set[str]:
    """The outputs that start where an input does. Any other overlap of an output is an error."""
    spans = [(span, False, name) for name, value in inputs.items() for span in _spans(value)]
    spans += [(span, True, name) for name, y in outputs.items() for span in _spans(y.value)]
    in_place = set()
    for (a, is_a_output, a_name), (b, is_b_output, b_name) in _overlapping(spans):
        if is_a_output and is_b_output:
            raise ArgumentError(f"the buffers of the outputs {a_name!r} and {b_name!r} overlap")
        if is_a_output or is_b_output:
            output, fed = (a_name, b_name) if is_a_output else (b_name, a_name)
            if a.start != b.start and outputs[output].is_callers:
                raise ArgumentError(
                    f"the buffer of output {output!r} overlaps input {fed!r}. To update an input "
                    "in place, bind both at the same address"
                )
            in_place.add(output)
    return in_place


def _spans(value: OrtValue | None) -> list[Span]:
    if value is not None and isinstance(value._content, list):
        return [OrtValue(item)._span for item in value._content]
    return [value._span] if value is not None and value.has_value() else []


_Bound = tuple[Span, bool, str]  # Its memory, whether it is an output, and its name.


def _overlapping(bound: Sequence[_Bound]) -> Iterator[tuple[_Bound, _Bound]]:
    """One sweep by address, since a decoder binds too many buffers to try each pair."""
    unfinished: dict[Hashable, list[_Bound]] = defaultdict(list)
    for each in sorted(bound, key=lambda each: each[0].start):
        space, start, stop = each[0]
        if start < stop:
            earlier = [other for other in unfinished[space] if other[0].stop > start]
            for other in earlier:
                yield other, each
            unfinished[space] = [*earlier, each]
