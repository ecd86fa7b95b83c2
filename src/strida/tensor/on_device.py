"""Eager calls on stored tensors. On a GPU, each operator is a program of one node."""

from collections.abc import Sequence

from strida import compiler, ops
from strida.compiler.ir import Builder, Function, Value, constant
from strida.compiler.lowering.layout import VIEWS
from strida.core.device import AnyArray, Device
from strida.core.dtypes import Array
from strida.core.errors import DeviceError
from strida.core.memo import memoized
from strida.core.spec import Spec, Strided
from strida.ops import traits
from strida.ops.attributes import Attributes
from strida.tensor.devices import CPU
from strida.tensor.stored import from_device, stored
from strida.tensor.tensor import Tensor, is_plain
from strida.tensor.view import View

REMEMBERED_PROGRAMS = 1024


def any_stored(values: Sequence[object]) -> bool:
    for value in values:  # noqa: SIM110  (A generator would slow every tiny call.)
        if isinstance(value, Tensor) and value._view is not None:
            return True
    return False


def common_device(values: Sequence[object]) -> Device:
    """A single number on the host goes along with any device."""
    placed = ((_device_of(x), x) for x in values)
    return only_device({device for device, x in placed if device is not CPU or _has_axes(x)})


def _device_of(x: object) -> Device:
    return x._view.device if isinstance(x, Tensor) and x._view is not None else CPU


def only_device(found: set[Device]) -> Device:
    if len(found) > 1:
        names = sorted(device.name for device in found)
        raise DeviceError(
            f"the arrays are on {' and '.join(names)}; bring them together with "
            f"x.on({names[-1]!r}) or sd.asarray(x, device={names[-1]!r})"
        )
    return next(iter(found), CPU)


def _has_axes(x: object) -> bool:
    return isinstance(x, list | tuple) or bool(getattr(x, "ndim", 0))


def device_for(op: str, inputs: Sequence[object]) -> Device:
    if op in traits.INDEXING:  # Indices may come from the host, as a key's integers do.
        inputs = [inputs[0], *(x for x in inputs[1:] if _device_of(x) is not CPU)]
    return common_device(inputs)


def on_device(x: Tensor, device: Device, sync: bool = True) -> AnyArray:
    """x as an array of the device's own kind, to read."""
    if x._view is not None:
        storage, _, strided, offset, _ = x._view
        return storage.read(device, strided, offset, sync)
    if not sync and x.ndim and device is not CPU:
        raise DeviceError(f"sync=False, but an input is on the CPU and not on {device.name}")
    return device.from_host(x._array)


def viewed(operator: ops.Operator, view: View, attributes: Attributes) -> Tensor | None:
    """None if the operator gives no view, or if it is a reshape that these strides do not allow."""
    if operator.name in traits.ALIAS:
        return stored(view, is_view=True)
    if operator.name not in VIEWS:
        return None
    storage, device, strided, offset, is_writable = view
    (result,) = operator.infer([strided.spec], attributes)
    strides: tuple[int, ...] | None
    moved, strides = 0, Strided.dense(result, tuple(range(result.ndim))).strides
    if result.size:
        moved, strides = VIEWS[operator.name](strided, result.shape, attributes)
    if strides is None:
        return None
    offset += moved * strided.dtype.itemsize
    is_writable &= operator.name != "broadcast_to"
    return stored(
        View(storage, device, Strided(*result, strides), offset, is_writable), is_view=True
    )


def run(
    op: str, inputs: Sequence[Tensor], attributes: Attributes, device: Device, sync: bool = True
) -> list[Tensor]:
    if not compiler.compiles(op, device):
        raise _no_kernel(device)
    # A known power is a few products, and has a kernel for integers too.
    is_known_power = op == "pow" and is_plain(inputs[1])
    exponent = inputs[1]._array if is_known_power else None
    operands = inputs[:1] if is_known_power else inputs
    call = _Call(op, tuple([Spec(x.shape, x.dtype) for x in operands]), attributes, exponent)
    compiled = _compiled(device, call)
    arrays = [on_device(x, device, sync) for x in operands]
    executable = compiled.for_inputs(arrays)
    if executable.has_host_calls:
        raise _no_kernel(device, f" for {' and '.join(str(x.dtype) for x in inputs)}")
    return [from_device(device, result) for result in executable.run(arrays)]


def _no_kernel(device: Device, detail: str = "") -> DeviceError:
    return DeviceError(f"it has no kernel on {device.name}{detail}; call it on x.on('cpu')")


class _Call:
    """Compared by its repr, since slices cannot be hashed, and since 1 equals True."""

    def __init__(
        self, op: str, specs: tuple[Spec, ...], attributes: Attributes, exponent: Array | None
    ) -> None:
        self.op, self.specs, self.attributes, self.exponent = op, specs, attributes, exponent
        known = None if exponent is None else (exponent.dtype, exponent.tobytes())
        self.key = (op, specs, repr(attributes), known)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self.key == other.key


@memoized(REMEMBERED_PROGRAMS)
def _compiled(device: Device, call: _Call) -> "compiler.CompiledFunction":
    builder, inputs = Builder(), list(map(Value, call.specs))
    known = [] if call.exponent is None else [constant(call.exponent.copy())]
    results = builder.add_all(call.op, [*inputs, *known], call.attributes)
    return compiler.CompiledFunction(
        Function(inputs, builder.nodes, results), device, optimize=True, tune=False
    )


def dense_copy(x: Tensor, device: Device, order: tuple[int, ...]) -> Tensor:
    """On the same device, with its axes nested in this order."""
    result = device.allocator(Strided.dense(Spec(x.shape, x.dtype), order))()
    compiler.copy_into(device, result, on_device(x, device))
    return from_device(device, result)


def overwrite(target: View, value: Tensor, sync: bool = True) -> None:
    """The value must broadcast to the target. It may overlap it."""
    device = target.device
    if value._view == target and target.is_writable:
        return  # As at the end of `x[i] += 1`.
    if value._view is not None and value._view.storage.may_alias(target.storage):
        value = dense_copy(value, device, value._strided.memory_order())
    source = on_device(value, device, sync)
    with target.writing(fills=not target.strided.is_broadcast, sync=sync) as destination:
        compiler.copy_into(device, destination, source)
