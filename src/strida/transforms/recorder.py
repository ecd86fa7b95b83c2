"""The trace that builds a graph."""

import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from strida import compiler, ops
from strida.compiler.frozen import frozen_constant
from strida.compiler.ir import Builder, Function, Value, constant
from strida.core.device import Device
from strida.core.dims import Dim, Expression, Scope
from strida.core.dims.scope import OPEN_TRACES
from strida.core.dims.substitution import scope_of
from strida.core.dtypes import FLOAT64, INT64, PYTHON_NUMBERS, Array, DType
from strida.core.errors import StridaError, TracingError
from strida.core.spec import UNKNOWN, Spec
from strida.ops.attributes import AlongAxis, Attributes
from strida.tensor.devices import CPU
from strida.tensor.operands import as_tensors, snapshot
from strida.tensor.symbolic import Symbolic, Trace, check_open, extent_trace
from strida.tensor.tensor import Tensor, as_array, as_tensor, wrap
from strida.transforms import extents
from strida.transforms.integers import Origin

Constants: TypeAlias = MutableMapping[Hashable, Value]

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


def _is_weak(x: object) -> bool:
    return type(x) in PYTHON_NUMBERS or isinstance(x, TracedNumber | Expression)


def _staying_weak(
    method: Callable[..., Tensor], counts_bools: bool = True
) -> Callable[..., Tensor]:
    """An operator of `Tensor`, whose result is a traced number if all its operands are numbers."""

    def call(x: "TracedNumber", *others: object) -> Tensor:
        if not all(map(_is_weak, others)):
            return method(x, *others)
        is_counted = counts_bools and x.dtype.kind == "b"  # True + True is 2.
        result = as_number(method(as_number(x.astype(INT64)) if is_counted else x, *others))
        if x.origin and type(result) is TracedNumber and result.dtype.kind in "bi":
            origins = [y.origin if type(y) is TracedNumber else y for y in (x, *others)]
            operands = [each for each in origins if isinstance(each, Origin | int)]
            if len(operands) == len(origins):
                result.origin = x.origin.log.result(method.__name__, operands)
        return result

    return call


class TracedNumber(Traced):
    """An int or float argument. As in Python, arithmetic among such numbers gives another."""

    __slots__ = ("origin",)
    is_weak = True

    def __init__(self, trace: "Recorder", value: Value) -> None:
        super().__init__(trace, value)
        self.origin: Origin | None = None  # Of an int that comes from jit's arguments alone.

    @property
    def _array(self) -> Array:
        raise TracingError(
            "this number is a run-time input, so it cannot be a shape, an axis, a window or any "
            "other Python value; name its argument in static_argnames"
        )

    __abs__ = _staying_weak(Tensor.__abs__)
    __neg__ = _staying_weak(Tensor.__neg__)
    __pos__ = _staying_weak(Tensor.__pos__)
    __eq__ = _staying_weak(Tensor.__eq__)  # type: ignore[assignment]
    __ne__ = _staying_weak(Tensor.__ne__)  # type: ignore[assignment]
    __lt__ = _staying_weak(Tensor.__lt__)
    __le__ = _staying_weak(Tensor.__le__)
    __gt__ = _staying_weak(Tensor.__gt__)
    __ge__ = _staying_weak(Tensor.__ge__)
    # As with any Python number, `n += 1` makes a new one.
    __add__ = __iadd__ = _staying_weak(Tensor.__add__)
    __radd__ = _staying_weak(Tensor.__radd__)
    __sub__ = __isub__ = _staying_weak(Tensor.__sub__)
    __rsub__ = _staying_weak(Tensor.__rsub__)
    __mul__ = __imul__ = _staying_weak(Tensor.__mul__)
    __rmul__ = _staying_weak(Tensor.__rmul__)
    __truediv__ = __itruediv__ = _staying_weak(Tensor.__truediv__)
    __rtruediv__ = _staying_weak(Tensor.__rtruediv__)
    __floordiv__ = __ifloordiv__ = _staying_weak(Tensor.__floordiv__)
    __rfloordiv__ = _staying_weak(Tensor.__rfloordiv__)
    __mod__ = __imod__ = _staying_weak(Tensor.__mod__)
    __rmod__ = _staying_weak(Tensor.__rmod__)
    __pow__ = __ipow__ = _staying_weak(Tensor.__pow__)
    __rpow__ = _staying_weak(Tensor.__rpow__)
    __and__ = __iand__ = _staying_weak(Tensor.__and__, counts_bools=False)
    __rand__ = _staying_weak(Tensor.__rand__, counts_bools=False)
    __or__ = __ior__ = _staying_weak(Tensor.__or__, counts_bools=False)
    __ror__ = _staying_weak(Tensor.__ror__, counts_bools=False)
    __xor__ = __ixor__ = _staying_weak(Tensor.__xor__, counts_bools=False)
    __rxor__ = _staying_weak(Tensor.__rxor__, counts_bools=False)
    __lshift__ = __ilshift__ = _staying_weak(Tensor.__lshift__)
    __rlshift__ = _staying_weak(Tensor.__rlshift__)
    __rshift__ = __irshift__ = _staying_weak(Tensor.__rshift__)
    __rrshift__ = _staying_weak(Tensor.__rrshift__)


class TracedExtents(Traced):
    """A small tensor whose elements are expressions over symbolic extents. See `extents.py`."""

    __slots__ = ("_made", "elements")

    def __init__(self, trace: "Recorder", elements: Array, dtype: DType) -> None:
        self._trace, self.elements, self._spec = trace, elements, Spec(elements.shape, dtype)
        self._made: Value | None = None

    @property
    def _value(self) -> Value:  # type: ignore[override]
        """Most are used only as shapes, so the nodes are made on demand."""
        if self._made is None:
            assert isinstance(self._trace, Recorder)
            b = self._trace.builder
            numbers = [b.number(element, self.dtype) for element in self.elements.flat]
            joined = (
                b.add("stack", *numbers, attributes=AlongAxis(0)) if numbers[1:] else numbers[0]
            )
            self._made = b.reshape(joined, self.shape)
        return self._made


def known_elements(x: object) -> Array | None:
    """The data of a tensor that has some while tracing. It may hold expressions."""
    if type(x) is TracedExtents:
        return x.elements
    if isinstance(x, Symbolic):
        return x._value.data if isinstance(x, Traced) else None
    return as_array(x)


def lifted(x: Tensor, beside: object) -> Tensor:
    """A concrete tensor as a constant of the graph that `beside` belongs to, if there is one.

    What is computed from it is then worked out once for all shapes, not again in each trace.
    """
    if type(beside) is not Traced or isinstance(x, Symbolic):
        return x
    assert isinstance(beside._trace, Recorder)
    return Traced(beside._trace, beside._trace.value_of(x))


def as_number(x: Tensor) -> Tensor:
    return TracedNumber(x._trace, x._value) if type(x) is Traced else x  # type: ignore[arg-type]


class Recorder(Trace):
    def __init__(
        self,
        device: Device = CPU,
        is_nested: bool = False,
        constants: Constants | None = None,
        scope: Scope | None = None,
    ) -> None:
        """A nested graph may read the values of the graphs around it, and lists them.

        Graphs that are given the same `constants` share their copies of captured arrays. `scope`
        has the symbols in the shapes of its inputs.
        """
        super().__init__(is_nested)
        self.device = device
        self.builder = Builder()
        self.inputs: list[Value] = []
        self.captured: dict[int, tuple[Symbolic, Value]] = {}
        self.homes_of_constants: set[Device] = set()  # Other than the host.
        self._constants = {} if constants is None else constants
        self._scope: Scope | None = None
        if scope is not None:
            self.adopt(scope)

    def adopt(self, scope: Scope) -> None:
        """From now on, what is computed from the scope's symbols is part of this graph."""
        self._scope = scope
        OPEN_TRACES[scope] = weakref.ref(self, lambda _: OPEN_TRACES.pop(scope, None))

    def close(self) -> None:
        super().close()
        if self._scope is not None:
            del OPEN_TRACES[self._scope]

    def lift(self, x: Tensor | Expression) -> Tensor:
        if isinstance(x, Tensor):
            return Traced(self, self.value_of(x))
        number: Any = x
        return TracedNumber(self, self.builder.number(number, INT64 if type(x) is Dim else FLOAT64))

    def extents(self, elements: Array, dtype: DType) -> Tensor:
        return TracedExtents(self, elements, dtype)

    def input(self, spec: Spec, is_weak: bool = False) -> Traced:
        self.inputs.append(Value(spec))
        return (TracedNumber if is_weak else Traced)(self, self.inputs[-1])

    def apply(
        self, operator: ops.Operator, inputs: Sequence[object], attributes: Attributes
    ) -> Sequence[Tensor]:
        for x in inputs:
            if type(x) is not Traced:
                inputs = as_tensors(operator, inputs)
                if (result := _folded(operator, inputs, attributes)) is not None:
                    return [result]
                break
        results = self._add(operator.name, list(map(self.value_of, inputs)), attributes)
        if any(type(size) is int and size == UNKNOWN for size in results[0].shape):
            self.builder.nodes.pop()
            raise TracingError(
                "the shape of its result depends on the data, but a graph's shapes are fixed; "
                "keep the shape with sd.where, or call it outside the graph"
            )
        return [Traced(self, value) for value in results]

    def _add(self, op: str, inputs: list[Value], attributes: Attributes) -> tuple[Value, ...]:
        """A replay applies the shape rule again, so the guards of that rule are not needed."""
        is_replayed = OPEN_TRACES and any(scope.is_replayed for scope in list(OPEN_TRACES))
        scope = scope_of(([x.shape for x in inputs], attributes)) if is_replayed else None
        if scope is None or not scope.is_replayed:
            return self.builder.add_all(op, inputs, attributes)
        try:
            with scope.visiting() as visit:
                return self.builder.add_all(op, inputs, attributes)
        except StridaError:  # The caller may catch it, and no node is left to replay.
            scope.visit.require_all(visit.guards)
            raise

    def value_of(self, x: object) -> Value:
        if isinstance(x, Traced) and x._trace is self:
            return x._value
        if not isinstance(x, Symbolic):
            if isinstance(x, Tensor) and x.device is not CPU:
                self.homes_of_constants.add(x.device)
            return shared_constant(as_tensor(x)._array, self._constants)
        check_open(x)
        if not self.is_nested:
            raise TracingError(
                "this traced value belongs to another graph; a graph can use only its own inputs, "
                "what is computed from them, and concrete arrays"
            )
        return self.captured.setdefault(id(x), (x, Value(x._spec)))[1]

    def function(self, outputs: Sequence[object]) -> Function:
        values = [self.value_of(x) for x in outputs]
        return compiler.passes.remove_dead_code(Function(self.inputs, self.builder.nodes, values))


def tensor_of_elements(elements: Array, dtype: DType) -> Tensor:
    """From an array of Python's numbers and expressions. It is concrete if it has only numbers."""
    trace = extent_trace(elements.ravel().tolist())
    return trace.extents(elements, dtype) if trace else wrap(elements.astype(dtype))


def _folded(operator: ops.Operator, inputs: Sequence[Any], attributes: Attributes) -> Tensor | None:
    """The result of an operator on symbolic extents and small constants, if it needs no node."""
    if TracedExtents not in map(type, inputs):
        return None
    known = [(known_elements(x), x.dtype) for x in inputs]
    small = [(x, dtype) for x, dtype in known if x is not None and x.size <= extents.MOST_ELEMENTS]
    result = extents.folded(operator, small, attributes) if len(small) == len(inputs) else None
    return result and tensor_of_elements(*result)


def shared_constant(array: Array, constants: Constants) -> Value:
    """An array is copied once, unless it has changed since."""
    if array.nbytes <= MOST_BYTES_KNOWN_BY_CONTENT:
        key: tuple[Hashable, ...] = (array.shape, array.dtype, array.strides, array.tobytes())
    else:
        key = (array.shape, array.dtype, array.strides, array.ctypes.data)
        if frozen := frozen_constant(array, key):
            return frozen
    known = constants.get(key)
    is_same = type(key[-1]) is bytes or (known and are_identical(known.data, array))
    if known is None or not is_same:
        known = constants[key] = constant(snapshot(array))
    return known


def are_identical(a: Array | None, b: Array) -> bool:
    if a is None or a.dtype != b.dtype:
        return False
    bits = f"V{a.itemsize}" if a.itemsize > 8 else f"u{a.itemsize}"
    return np.array_equal(a.view(bits), b.view(bits))
