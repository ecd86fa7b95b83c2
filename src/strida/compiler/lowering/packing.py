"""Rearranges constants for kernels, once."""

from collections.abc import Hashable
from typing import NamedTuple

from strida.compiler.ir import Value, constant
from strida.compiler.recipes import Packed
from strida.core.allocation import Slabs
from strida.core.device import Device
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
        assert self._device.is_host and launch.packs
        key = (launch.generator, launch.config, launch.chunks, *launch.sizes.values(), offset)
        if key in source.derived:
            found: Value = source.derived[key]
            return found
        if (source, key) not in self._pending:
            first = 2 * len(self._pending)
            buffers = (first, offset * source.dtype.itemsize), (first + 1, 0)
            packed = constant(self._slabs.take(launch.packs[1]))
            packed.recipe = Packed(launch, source.source, offset)
            self._pending[source, key] = _Pending(launch._replace(buffers=buffers), packed)
        return self._pending[source, key].packed

    def finish(self, program: Program) -> None:
        """Fill in the new constants of this program, which has not run yet."""
        if not self._pending:
            return
        pending, self._pending = self._pending, {}
        values = [x for (source, _), each in pending.items() for x in (source, each.packed)]
        arrays = tuple([x.data for x in values if x.data is not None])
        launches = [each.launch for each in pending.values()]
        self._device.prepare([*launches, *program.launches()])
        self._device.load(Program.of_launches(launches, list(map(Strided.of, arrays))))(arrays)
        # Only now may other threads find them.
        for (source, key), each in pending.items():
            source.derived[key] = each.packed
