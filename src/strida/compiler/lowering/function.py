"""Lowers a whole fused function to a program."""

from collections.abc import Sequence

from strida.compiler.ir import Function
from strida.compiler.lowering.assembly import assemble
from strida.compiler.lowering.emitter import Emitter, Planner
from strida.compiler.lowering.layout import Buffer, Kind, Place
from strida.compiler.lowering.nodes import lower_function
from strida.core.device import Device
from strida.core.spec import Strided
from strida.runtime.program import Program


def program_of_function(
    function: Function, feeds: Sequence[Strided], device: Device, plan: Planner
) -> Program:
    """`feeds` has the strides of its inputs. Lowering chooses those of its results."""
    emitter = Emitter(device, plan)
    inputs = [emitter.whole(Buffer(Kind.INPUT), strided) for strided in feeds]
    results = [_as_result(emitter, place) for place in lower_function(emitter, function, inputs)]
    return assemble(emitter, inputs, results)


def _as_result(emitter: Emitter, place: Place) -> Place:
    """Each result is an array of its own. Its last step writes it there, if that can be."""
    if place.buffer.kind is not Kind.ARENA or not place.fills_buffer():
        place = emitter.copied(place)
    place.buffer.kind = Kind.RESULT
    return place
