"""A copy between two arrays of one device, outside any program."""

from typing import Any

from strida.core.device import Device
from strida.core.memo import memoized
from strida.core.spec import Strided
from strida.ops.computation import Computation, LoopFusion, Term


def copy_into(device: Device, destination: Any, source: Any) -> None:
    """The source is broadcast and converted to fit. The two must not overlap."""
    if device.is_host:
        destination[...] = source
    elif 0 not in destination.shape:
        _copier(device, source.strided, destination.strided)((source, destination))


@memoized(1024)
def _copier(device: Device, source: Strided, destination: Strided) -> Any:
    computation = Computation((source.dtype,), (Term("astype", (0,), destination.dtype),), (1,))
    loop = LoopFusion(computation, destination.shape)
    return device.link(device.plan("loop_fusion", [source], [destination], loop))
