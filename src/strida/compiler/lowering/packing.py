"""Rearranges constants for kernels, once."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from strida.compiler.ir import Value, constant
from strida.compiler.recipes import Packed
from strida.core.allocation import Slabs
from strida.core.device import AnyArray, Device
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.runtime.program import Program


class _Pending(NamedTuple):
    launch: Launch
    packed: Value


class Packer:
    """Packs all the constants of a program in one run, so that their kernels compile together."""

    def __init__(self, device: Device) -> None:
        self._device, self._slabs = device, Slabs()
        self._pending: dict[tuple[Value, Hashable], _Pending] = {}

    def packed(self, launch: Launch, source: Value, offset: int) -> Value:
        """All programs share it. A new one has its data only after `finish`."""
        assert launch.packs
        kernel = self._device, launch.generator, launch.config
        key = (*kernel, launch.chunks, *launch.sizes.values(), offset)
        if key in source.derived:
            found: Value = source.derived[key]
            return found
        if (source, key) not in self._pending:
            first = 2 * len(self._pending)
            buffers = (first, offset * source.dtype.itemsize), (first + 1, 0)
            packed = self._new_constant(launch.packs[1])
            packed.recipe = Packed(launch, source.source, offset)
            self._pending[source, key] = _Pending(launch._replace(buffers=buffers), packed)
        return self._pending[source, key].packed

    def _new_constant(self, nbytes: int) -> Value:
        if self._device.is_host:
            return constant(self._slabs.take(nbytes))
        packed = constant(np.broadcast_to(np.uint8(0), nbytes))  # The host has no copy.
        packed.derived[self._device] = self._device.arena_allocator(nbytes)()
        return packed

    def finish(self, program: Program) -> None:
        """Fill in the new constants of this program, which has not run yet."""
        if not self._pending:
            return
        pending, self._pending = self._pending, {}
        device, launches = self._device, [each.launch for each in pending.values()]
        values = [x for (source, _), each in pending.items() for x in (source, each.packed)]
        # A GPU holds the plain weights only while it packs them.
        arrays = tuple([x.derived.get(device) or _uploaded(x, device) for x in values])
        strided = [Strided.of(x.source.data) for x in values]
        device.prepare([*launches, *program.launches()])
        device.load(Program.of_launches(launches, strided))(arrays)
        device.wait()  # Another queue may be the first to read them.
        # Only now may other threads find them.
        for (source, key), each in pending.items():
            source.derived[key] = each.packed


def on_device(constant: Value, device: Device) -> AnyArray:
    """The programs for all shapes share one copy."""
    if device.is_host:
        return constant.data
    if device not in constant.derived:
        constant.derived[device] = _uploaded(constant, device)
    return constant.derived[device]


def _uploaded(constant: Value, device: Device) -> AnyArray:
    return constant.data if device.is_host else device.from_host(constant.source.data)
