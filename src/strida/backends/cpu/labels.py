"""The kernel of `check_labels` and `check_lengths`."""

from collections.abc import Sequence
from typing import Any

from strida.backends.cpu.codegen.target import Target
from strida.core.spec import Strided
from strida.kernel.lang.calling import OUT_OF_RANGE, Arguments, Launch
from strida.kernel.lang.control import finish, loop, when
from strida.kernel.lang.types import INT64
from strida.kernel.lang.values import Expr
from strida.kernel.lib.axes import Cut, take_piece
from strida.ops.attributes import UpperBound

CHUNK_LENGTH = 2**15


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: UpperBound
) -> list[Launch]:
    (labels,), classes = inputs, attributes.bound
    cut = Cut.evenly(labels.shape[0], CHUNK_LENGTH)
    sizes = cut.sizes("labels") | {"stride": labels.strides[0], "classes": classes}
    return [Launch(generate, (), sizes, cut.pieces)]


def generate(target: Target, config: Any, arguments: Arguments, chunk: Expr) -> None:
    with loop(*take_piece(arguments, "labels", chunk)[:2]) as n:
        label = arguments.buffer(0, INT64)[n * arguments.size("stride")]
        with when((label < 0) | (label >= arguments.size("classes"))):
            finish(OUT_OF_RANGE)
        arguments.buffer(1, INT64)[n] = label
