"""Graphs with named inputs and outputs, and the programs that they compile to."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING

from strida import compiler
from strida.compiler.ir import Function, Value
from strida.core import dtypes, shapes
from strida.core.device import AnyArray, Device
from strida.core.dtypes import PYTHON_NUMBERS, Array, DTypeLike
from strida.core.errors import ArgumentError, DeviceError, DTypeError, ShapeError, blame
from strida.core.spec import Spec
from strida.tensor.devices import CPU, as_device
from strida.tensor.eager import composite
from strida.tensor.numbers import exactly_from_python
from strida.tensor.on_device import on_device
from strida.tensor.stored import from_device
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_array
from strida.transforms.recorder import Recorder, Traced

if TYPE_CHECKING:
    import onnx

__all__ = ["Graph", "load"]


class Graph:
    """Call strida's functions on its inputs: each call adds a node, and infers its result."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._inputs: list[str] = []
        self._outputs: dict[str, Value] = {}

    @composite
    def input(self, name: str, shape: Ints, dtype: DTypeLike = dtypes.FLOAT32) -> Tensor:
        _check_new(name, self._inputs, "input")
        spec = Spec(shapes.as_shape(shape), dtypes.as_dtype(dtype))
        if spec.nbytes >= 2**63:
            raise ShapeError(f"{spec} is larger than any memory can be")
        traced = self._recorder.input(spec)
        self._inputs.append(name)
        return traced

    @composite
    def constant(self, value: ArrayLike) -> Tensor:
        """A copy of an array, as a traced value. Arrays beside traced values need no such step."""
        return Traced(self._recorder, self._recorder.value_of(value))

    @composite
    def output(self, name: str, value: ArrayLike) -> None:
        _check_new(name, list(self._outputs), "output")
        if isinstance(value, tuple):
            raise ArgumentError(f"{name!r} is a tuple; make each of its arrays an output")
        self._outputs[name] = self._recorder.value_of(value)

    def _function(self) -> Function:
        recorder = self._recorder
        return Function(recorder.inputs, recorder.builder.nodes, list(self._outputs.values()))

    def compile(
        self,
        device: Device | str = "cpu",
        tune: bool = False,
        optimize: bool = True,
        winograd: bool = True,
    ) -> "CompiledGraph":
        """With `tune`, each step's variants are timed. The program is a snapshot of the graph."""
        if not self._outputs:
            raise ArgumentError("compile: the graph has no outputs; name one with `output`")
        function = compiler.passes.remove_dead_code(self._function())
        compiled = compiler.CompiledFunction(
            function, as_device(device), bool(optimize), bool(tune), bool(winograd)
        )
        return CompiledGraph(function, self._inputs, list(self._outputs), compiled)

    def to_dot(self) -> str:
        """The graph as it was written, in Graphviz's language."""
        return compiler.printing.as_dot(self._function(), self._inputs, list(self._outputs))

    @composite
    def to_onnx(self) -> "onnx.ModelProto":
        """The graph as an `onnx.ModelProto`, which `onnx.save` writes to a file."""
        from strida.export.model import as_onnx  # It imports onnx, which is slow.

        if not self._outputs:
            raise ArgumentError("the graph has no outputs; name one with `output`")
        function = compiler.passes.remove_dead_code(self._function())
        model: onnx.ModelProto = as_onnx(function, self._inputs, list(self._outputs))
        return model


def _check_new(name: object, taken: Sequence[str], role: str) -> None:
    if not isinstance(name, str):
        raise DTypeError(f"the name must be a string, not {name!r}")
    if name in taken:
        raise ArgumentError(f"there is already an {role} named {name!r}")


class CompiledGraph:
    """What `Graph.compile` and `load` give. Users know it as `sd.Program`. Threads may share it."""

    def __init__(
        self,
        function: Function,
        inputs: Sequence[str],
        outputs: Sequence[str],
        compiled: "compiler.CompiledFunction",
    ) -> None:
        self._function, self._compiled = function, compiled
        self._inputs = {name: x.spec for name, x in zip(inputs, function.inputs, strict=True)}
        self._outputs = {name: y.spec for name, y in zip(outputs, function.outputs, strict=True)}
        self._dense = compiled.for_dense_inputs()

    @property
    def device(self) -> Device:
        return self._compiled.device

    @property
    def inputs(self) -> dict[str, Spec]:
        """Each input's `shape` and `dtype`, by name."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, Spec]:
        return dict(self._outputs)

    @property
    def arena_bytes(self) -> int:
        """The memory that one run needs beside its inputs and results."""
        return self._dense.program.arena_bytes

    @property
    def estimated_ms(self) -> float:
        """The time of one run: as measured while tuning, or else from a rough model."""
        measured = self._compiled.tuner.measured_ms
        return compiler.profile.estimate_ms(self._dense.program.instructions, self.device, measured)

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Tensor]:
        """The outputs by name, each in new memory on the program's device."""
        device, results = self.device, self._compiled.run(self._arrays(feeds))
        return {
            name: from_device(device, y) for name, y in zip(self._outputs, results, strict=True)
        }

    def profile(self, feeds: Mapping[str, ArrayLike]) -> "compiler.profile.Profile":
        """Time each step. The result prints as a table."""
        arrays = self._arrays(feeds)
        return compiler.profile.measure(self._compiled.for_inputs(arrays), arrays)

    @composite
    def save(self, path: str | PathLike[str]) -> None:
        """Write the graph and its constants. An existing file is replaced whole or not at all."""
        names = list(self._inputs), list(self._outputs)
        compiler.file.write(
            path,
            compiler.file.Saved(
                self._function, *names, self._compiled.optimize, self._compiled.winograd
            ),
        )

    def to_dot(self) -> str:
        """The graph after its passes, with one box for each fused kernel."""
        return compiler.printing.as_dot(
            self._compiled.function, list(self._inputs), list(self._outputs)
        )

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {spec}" for name, spec in named.items())
            for named in (self._inputs, self._outputs)
        )
        return f"<Program ({inputs}) -> ({outputs})>"

    def _arrays(self, feeds: Mapping[str, ArrayLike]) -> list[AnyArray]:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise DTypeError(f"the feeds must be a dict with the keys {list(self._inputs)}")
        if feeds.keys() != self._inputs.keys():
            missing = [f"input {name!r} is missing" for name in self._inputs if name not in feeds]
            extra = [f"there is no input {name!r}" for name in feeds if name not in self._inputs]
            raise ArgumentError(
                f"{'; '.join(missing + extra)}. The inputs are {list(self._inputs)}"
            )
        return [_feed(name, feeds[name], spec, self.device) for name, spec in self._inputs.items()]


def _feed(name: str, value: ArrayLike, spec: Spec, device: Device) -> AnyArray:
    if type(value) in PYTHON_NUMBERS or type(value) in (list, tuple):
        with blame(f"input {name!r}"):
            array: Array | Tensor = exactly_from_python(value, spec.dtype)
    else:
        array = value if isinstance(value, Tensor) and value._view is not None else as_array(value)
    if array.shape != spec.shape:
        raise ShapeError(f"input {name!r} has shape {array.shape}, but must have {spec.shape}")
    if array.dtype != spec.dtype:
        raise DTypeError(f"input {name!r} is {array.dtype}, but must be {spec.dtype}; use astype")
    if not isinstance(array, Tensor):
        return device.from_host(array)
    if array.device not in (device, CPU):
        raise DeviceError(
            f"input {name!r} is on {array.device.name}, but the program is on {device.name}; "
            f"pass x.on({device.name!r})"
        )
    return on_device(array, device)


@composite
def load(
    path: str | PathLike[str], *, device: Device | str = "cpu", tune: bool = False
) -> CompiledGraph:
    """Read and compile a program that `Program.save` wrote. No code in the file is run."""
    function, inputs, outputs, optimize, winograd = compiler.file.read(path)
    chosen = as_device(device)
    with compiler.file.refusing(path):
        return CompiledGraph(
            function,
            inputs,
            outputs,
            compiler.CompiledFunction(function, chosen, optimize, tune, winograd),
        )
