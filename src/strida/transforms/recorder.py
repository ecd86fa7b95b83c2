"""The trace that builds a graph."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from strida import ops
from strida.compiler.frozen import frozen_constant
from strida.compiler.ir import Builder, Function, Value, constant
from strida.compiler.passes.dead_code import remove_dead_code
from strida.core.device import Device
from strida.core.dtypes import INT64, PYTHON_NUMBERS, Array
from strida.core.errors import TracingError
from strida.core.spec import UNKNOWN, Spec
from strida.functions import methods
from strida.ops.attributes import Attributes
from strida.tensor.devices import CPU
from strida.tensor.operands import as_tensors, snapshot
from strida.tensor.stored import Stored
from strida.tensor.symbolic import Symbolic, Trace, check_open
from strida.tensor.tensor import Tensor, as_tensor
from strida.transforms.integers import Origin

Constants: TypeAlias = MutableMapping[Any, Value]

# A larger array is known by its address, and is then compared with its copy.
MOST_BYTES_KNOWN_BY_CONTENT = 2**14


class Traced(Symbolic):
    __slots__ = ("_value",)
    _advice = (
        "NumPy's functions and arrays need data, so use strida's: sd.sum(x), sd.stack([x, y]), "
        "sd.asarray(table)[x], or y = y + x for y += x. An option can be named in static_argnames"
    )

    def __init__(self, trace: "Recorder", value: Value) -> None:
        self._trace, self._value, self._spec = trace, value, value.spec

    @property
    def device(self) -> Device:
        assert isinstance(self._trace, Recorder)
        return self._trace.device

    @property
    def _peer_device(self) -> Device:
        return CPU  # A graph's constants come from the host.


class TracedNumber(Traced):
    """An int or float argument. As in Python, arithmetic among such numbers gives another."""

    __slots__ = ("origin",)
    is_weak = True

    def __init__(self, trace: "Recorder", value: Value) -> None:
        super().__init__(trace, value)
        self.origin: Origin | None = None  # Of an int that comes from jit's arguments alone.

    @property
    def _array(self) -> Array:  # type: ignore[override]
        raise TracingError(
            "this number is a run-time input, so it cannot be a shape, an axis, a window or any "
            "other Python value; name its argument in static_argnames"
        )


def lifted(x: Tensor, beside: Any) -> Tensor:
    """A concrete tensor as a constant of the graph that `beside` belongs to, if there is one.

    What is computed from it is then worked out once for all shapes, not again in each trace.
    """
    if type(beside) is not Traced or isinstance(x, Symbolic):
        return x
    assert isinstance(beside._trace, Recorder)
    return Traced(beside._trace, beside._trace.value_of(x))


def as_number(x: Tensor) -> Tensor:
    return TracedNumber(x._trace, x._value) if type(x) is Traced else x  # type: ignore[arg-type]


def _staying_weak(name: str, counts_bools: bool) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    def call(x: TracedNumber, *others: Any) -> Any:
        if not all(
            type(other) in PYTHON_NUMBERS or type(other) is TracedNumber for other in others
        ):
            return method(x, *others)
        is_counted = counts_bools and x.dtype.kind == "b"  # True + True is 2.
        result = as_number(method(as_number(x.astype(INT64)) if is_counted else x, *others))
        if x.origin and type(result) is TracedNumber and result.dtype.kind in "bi":
            operands: list[Any] = [y.origin if type(y) is TracedNumber else y for y in (x, *others)]
            if all(isinstance(operand, Origin | int) for operand in operands):
                result.origin = x.origin.log.result(name, operands)
        return result

    return call


def _define_number_methods() -> None:
    for name in ("abs", "neg", "pos", *methods.COMPARISONS):
        setattr(TracedNumber, f"__{name}__", _staying_weak(f"__{name}__", counts_bools=True))
    for name in methods.ARITHMETIC:
        forward, reflected = (
            _staying_weak(f"__{side}{name}__", counts_bools=name not in ("and", "or", "xor"))
            for side in ("", "r")
        )
        for side, method in (("", forward), ("i", forward), ("r", reflected)):
            setattr(TracedNumber, f"__{side}{name}__", method)


_define_number_methods()


class Recorder(Trace):
    def __init__(
        self, device: Device = CPU, is_nested: bool = False, constants: Constants | None = None
    ) -> None:
        """A nested graph may read the values of the graphs around it, and lists them.

        Graphs that are given the same `constants` share their copies of captured arrays.
        """
        super().__init__(is_nested)
        self.device = device
        self.builder = Builder()
        self.inputs: list[Value] = []
        self.captured: dict[int, tuple[Symbolic, Value]] = {}
        self.homes_of_constants: set[Device] = set()  # Other than the host.
        self._constants = {} if constants is None else constants

    def input(self, spec: Spec, is_weak: bool = False) -> Traced:
        self.inputs.append(Value(spec))
        return (TracedNumber if is_weak else Traced)(self, self.inputs[-1])

    def apply(
        self, operator: ops.Operator, inputs: Sequence[Any], attributes: Attributes
    ) -> Sequence[Tensor]:
        for x in inputs:
            if type(x) is not Traced:
                inputs = as_tensors(operator, inputs)
                break
        results = self.builder.add_all(operator.name, list(map(self.value_of, inputs)), attributes)
        if UNKNOWN in results[0].shape:
            self.builder.nodes.pop()
            raise TracingError(
                "the shape of its result depends on the data, but a graph's shapes are fixed; "
                "keep the shape with sd.where, or call it outside the graph"
            )
        return [Traced(self, value) for value in results]

    def value_of(self, x: Any) -> Value:
        if isinstance(x, Traced) and x._trace is self:
            return x._value
        if not isinstance(x, Symbolic):
            if isinstance(x, Stored) and x.device is not CPU:
                self.homes_of_constants.add(x.device)
            return shared_constant(as_tensor(x)._array, self._constants)
        check_open(x)
        if not self.is_nested:
            raise TracingError(
                "this traced value belongs to another graph; a graph can use only its own inputs, "
                "what is computed from them, and concrete arrays"
            )
        return self.captured.setdefault(id(x), (x, Value(x._spec)))[1]

    def function(self, outputs: Sequence[Any]) -> Function:
        values = [self.value_of(x) for x in outputs]
        return remove_dead_code(Function(self.inputs, self.builder.nodes, values))


def shared_constant(array: Array, constants: Constants) -> Value:
    """An array is copied once, unless it has changed since."""
    if array.nbytes <= MOST_BYTES_KNOWN_BY_CONTENT:
        key: Any = (array.shape, array.dtype, array.strides, array.tobytes())
    else:
        key = (array.shape, array.dtype, array.strides, array.ctypes.data)
        if frozen := frozen_constant(array, key):
            return frozen
    known = constants.get(key)
    is_same = type(key[-1]) is bytes or (known and are_identical(known.data, array))
    if known is None or not is_same:
        known = constants[key] = constant(snapshot(array))
    return known


def are_identical(a: Any, b: Array) -> bool:
    bits = f"V{a.itemsize}" if a.itemsize > 8 else f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))
