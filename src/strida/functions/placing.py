"""Moving tensors between devices."""

from typing import cast

from strida import compiler
from strida.core.device import Accelerator, Device
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, TracingError
from strida.core.spec import Shape, Spec, Strided
from strida.tensor.devices import CPU, as_device
from strida.tensor.eager import composite
from strida.tensor.on_device import dense_copy, on_device
from strida.tensor.stored import from_device, stored, uploaded, view_of
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor, wrap


def _checked(x: Tensor, device: Device | str | None) -> Device:
    found = as_device(device)
    if isinstance(x, Symbolic) and found is not x.device:
        raise TracingError(f"a traced value cannot move to {found.name}; move it before the call")
    if found is not CPU:
        cast(Accelerator, found).require(x.dtype)
    return found


@composite
def on(x: Tensor, device: Device | str | None, /) -> Tensor:
    found = _checked(x, device)
    return x if found is x.device else stored(view_of(x)._replace(device=found), is_view=True)


@composite
def sync(x: Tensor, device: Device | str | None, /) -> Tensor:
    found = _checked(x, device)
    if x._view is not None or found is not x.device:
        view_of(x).storage.sync(found)
    return x


@composite
def to_device(x: Tensor, device: Device | str | None, /, *, stream: object = None) -> Tensor:
    if stream is not None:
        raise ArgumentError(f"strida uses one stream, so stream must be None, not {stream!r}")
    if x._view is not None and x.is_view:  # It may be what `on` made of another device's tensor.
        return _copied(x, _checked(x, device))
    return moved(x, device)


def moved(x: Tensor, device: Device | str | None) -> Tensor:
    found = _checked(x, device)
    is_shared = x._view is not None and x._view.storage.home() is not None
    return x if found is x.device and (found is CPU or not is_shared) else _copied(x, found)


def _copied(x: Tensor, found: Device) -> Tensor:
    order = x._strided.memory_order()
    if found in x.resident:
        return dense_copy(x, found, order)
    if found is not CPU:
        return uploaded(x if CPU in x.resident else _copied(x, CPU), found)
    # Only the part that x covers, and without leaving a second copy in its storage.
    source = x if x.device in x.resident else on(x, next(iter(x.resident)))
    dense = dense_copy(source, source.device, order)
    return wrap(source.device.to_host(on_device(dense, source.device)))


def on_gpu_filled(value: Array, shape: Shape, order: str, device: Device) -> Tensor:
    """Made on the device, with no transfer."""
    axes = tuple(range(len(shape)))
    result = device.allocator(
        Strided.dense(Spec(shape, value.dtype), axes[::-1] if order == "F" else axes)
    )()
    compiler.copy_into(device, result, device.from_host(value))
    return from_device(device, result)
