"""What the planners of convolution know of a layer, and how they pack its weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.kernels import loops
from strida.backends.gpu.target import GpuTarget
from strida.core.dims import larger
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lib.axes import stride_names
from strida.ops.computation import Computation, LoopFusion, Term
from strida.ops.convolution import Convolution

X, W = range(2)  # Among the arrays.


class Layer(NamedTuple):
    """A *pixel* is a place in the result, and a *term* is one tap of one input channel."""

    x: Strided
    w: Strided
    y: Strided
    convolution: Convolution

    @property
    def ndim(self) -> int:
        return len(self.x.shape)

    @property
    def outputs(self) -> int:
        """Of one group."""
        return self.w.shape[0] // self.convolution.groups

    @property
    def pixels(self) -> int:
        return math.prod([self.y.shape[0], *self.y.shape[2:]])

    @property
    def terms(self) -> int:
        return math.prod(self.w.shape[1:])

    @property
    def has_channels_last(self) -> bool:
        return self.x.strides[1] == 1

    @property
    def term_axes(self) -> tuple[int, ...]:
        """The axes of a window, from the one that varies quickest in x."""
        taps = range(self.ndim - 1, 1, -1)
        return (1, *taps) if self.has_channels_last else (*taps, 1)

    @property
    def largest_index(self) -> int:
        """Of an element in the padded picture."""
        every = self.convolution.windows(self.x.shape, self.w.shape)
        return larger(*(each.before + each.size + each.after for each in every))

    def sizes(self, arrays: Sequence[Strided]) -> dict[str, int]:
        """The windows along each axis, and the arrays' strides."""
        sizes = {"1.window": self.w.shape[1], "groups": self.convolution.groups}
        for axis, strides in enumerate(
            zip(*[x.strides_in(self.ndim) for x in arrays], strict=True)
        ):
            sizes.update(zip(stride_names(f"axis {axis}", len(arrays)), strides, strict=True))
        for axis, windows in enumerate(self.convolution.windows(self.x.shape, self.w.shape), 2):
            sizes |= {f"{axis}.{field}": value for field, value in windows._asdict().items()}
        return sizes

    def packed_weights(self) -> Strided:
        """They have a dense row of all output channels for each term, in the order of the terms."""
        return Strided.dense(self.w.spec, (*self.term_axes[::-1], 0))

    def packing(self, target: GpuTarget) -> Launch:
        dtype = self.w.dtype
        copy = LoopFusion(Computation((dtype,), (Term("copy", (0,), dtype),), (1,)), self.w.shape)
        (launch,) = loops.plan(target, [self.w], [self.packed_weights()], copy)
        return launch._replace(packs=(W, self.w.spec.nbytes))


def split_strides(x: Strided, ndim: int, axis: int) -> tuple[int, list[int]]:
    """The stride along one axis, and all the others."""
    strides = list(x.strides_in(ndim))
    return strides.pop(axis), strides
