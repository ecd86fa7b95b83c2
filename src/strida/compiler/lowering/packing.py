"""Rearranges a constant for a kernel, once."""

from strida.compiler.ir import Value, constant
from strida.compiler.lowering.layout import Place
from strida.core.allocation import aligned_bytes
from strida.core.device import Device
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.runtime.program import Program


def packed_constant(device: Device, launch: Launch, place: Place) -> Value:
    """The programs for all shapes share it."""
    source = place.buffer.value
    assert device.is_host and source is not None and source.data is not None and launch.packs
    key = (launch.generator, launch.config, launch.chunks, *launch.sizes.values(), place.offset)
    if key not in source.derived:
        packed = aligned_bytes(launch.packs[1])
        launch = launch._replace(buffers=((0, place.offset * source.dtype.itemsize), (1, 0)))
        arrays = source.data, packed
        device.load(Program.of_launches([launch], list(map(Strided.of, arrays))))(arrays)
        source.derived[key] = constant(packed)
    found: Value = source.derived[key]
    return found
