"""Lowers a whole fused function to a program."""

from collections.abc import Container, Sequence

from strida.compiler.ir import Function
from strida.compiler.lowering.assembly import assemble
from strida.compiler.lowering.emitter import Emitter, Planner
from strida.compiler.lowering.layout import Buffer, Kind, Place
from strida.compiler.lowering.nodes import lower_function
from strida.core.device import Device
from strida.core.spec import Strided
from strida.runtime.program import Program


def program_of_function(
    function: Function,
    feeds: Sequence[Strided],
    device: Device,
    plan: Planner,
    row_major: Container[int] = (),
) -> Program:
    """`feeds` has its inputs' strides. `row_major` numbers the results that must be so."""
    emitter = Emitter(device, plan)
    inputs = [emitter.whole(Buffer(Kind.INPUT), strided) for strided in feeds]
    places = lower_function(emitter, function, inputs)
    results = [_as_result(emitter, place, n in row_major) for n, place in enumerate(places)]
    return assemble(emitter, inputs, results)


def _as_result(emitter: Emitter, place: Place, row_major: bool) -> Place:
    """Each result is an array of its own. Its last step writes it there, if that can be."""
    if row_major and not place.strided.is_row_major:
        source, place = place, emitter.new(place.strided.spec)
        emitter.copy(source, place)
    elif place.buffer.kind is not Kind.ARENA or not place.fills_buffer():
        place = emitter.copied(place)
    place.buffer.kind = Kind.RESULT
    return place
