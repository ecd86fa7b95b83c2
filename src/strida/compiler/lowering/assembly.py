"""Makes a program of the steps that were emitted, by laying out their memory."""

import itertools
from collections.abc import Sequence

from strida.compiler.ir import number
from strida.compiler.lowering import arena
from strida.compiler.lowering.emitter import BYTE, Emitter, block_of, only_case
from strida.compiler.lowering.layout import Buffer, Kind, Place
from strida.compiler.lowering.packing import on_device
from strida.core import limits
from strida.core.device import AnyArray, Device
from strida.core.dims import is_surely_same
from strida.core.spec import Spec, Strided
from strida.ops.attributes import Attributes
from strida.runtime.program import Program


def program_of_kernel(
    op: str,
    feeds: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Attributes,
    device: Device,
) -> Program:
    """For an operator that the device has a kernel for, with the caller's strides on both sides."""
    emitter = Emitter(device, lambda problem: only_case(device.plan(*problem)))
    inputs = [emitter.whole(Buffer(Kind.INPUT), strided) for strided in feeds]
    results = [emitter.whole(Buffer(Kind.RESULT), strided) for strided in outputs]
    is_planned = emitter.kernel(op, inputs, results, attributes)
    assert is_planned, "a device declines only fused nodes"
    return assemble(emitter, inputs, results)


def assemble(emitter: Emitter, inputs: Sequence[Place], results: Sequence[Place]) -> Program:
    """The buffers are numbered in the order that `Program` gives."""
    by_kind: dict[Kind, list[Buffer]] = {kind: [] for kind in Kind}
    for buffer in emitter.buffers:
        by_kind[buffer.kind].append(buffer)
    numbers = itertools.count()
    for place in (*inputs, *results):
        place.buffer.number = next(numbers)
    used = [each for each in by_kind[Kind.ARENA] if each.first_step >= 0]
    intermediates = [each for each in used if not is_surely_same(each.nbytes, 0)]
    arena_bytes, arena_number = arena.lay_out(intermediates), next(numbers) if intermediates else 0
    limits.check_array(Spec((arena_bytes,), BYTE))
    for buffer in intermediates:
        buffer.number = arena_number
    for buffer in (*by_kind[Kind.CONSTANT], *by_kind[Kind.CURSOR]):
        buffer.number = next(numbers)
    program = Program(
        tuple([place.strided for place in inputs]),
        tuple([place.strided for place in results]),
        block_of(emitter.steps),
        arena_bytes,
        tuple([_constant(each, emitter.device) for each in by_kind[Kind.CONSTANT]]),
        len(by_kind[Kind.CURSOR]),
        tuple([each.value and each.value.recipe for each in by_kind[Kind.CONSTANT]]),
    )
    emitter.packer.finish(program)
    return program


def _constant(buffer: Buffer, device: Device) -> AnyArray:
    """One that is read only in its packed form takes no room on a GPU."""
    assert buffer.value is not None
    is_needed = device.is_host or buffer.first_step >= 0
    return on_device(buffer.value if is_needed else number(0, BYTE), device)
