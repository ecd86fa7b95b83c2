"""Rearranges a constant for a kernel, once."""

import numpy as np

from strida.compiler.ir import Value, constant
from strida.compiler.lowering.layout import Place
from strida.core.device import Device
from strida.core.rounding import CACHE_LINE
from strida.kernel.lang.calling import Launch


def packed_constant(device: Device, launch: Launch, place: Place) -> Value:
    assert device.is_host and launch.packs is not None and place.buffer.value is not None
    memory = np.empty(launch.packs[1] + CACHE_LINE, np.uint8)
    packed = memory[-memory.ctypes.data % CACHE_LINE :][: launch.packs[1]]
    buffers = ((0, place.offset * place.strided.dtype.itemsize), (1, 0))
    device.link([launch._replace(buffers=buffers)])((place.buffer.value.data, packed))
    return constant(packed)
