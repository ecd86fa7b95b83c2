"""Copies of a layer's arrays in the layouts that a schedule needs, and room for partial results."""

from collections.abc import Sequence

from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.loops import fused
from strida.core.rounding import CACHE_LINE, ceil_div
from strida.core.spec import Spec, Strided
from strida.kernel.lang.calling import Launch
from strida.ops.computation import Computation, LoopFusion, Term

CHANNELS_LAST = (0, 2, 3, 4, 1)
Binding = tuple[int, int]  # As in `Launch.buffers`.


class Workspace:
    """Collects the launches that run before and after a layer's main launch.

    Its methods replace arrays of `layer` by copies. Plan that layer, and call `launches`.
    """

    def __init__(self, layer: Layer, numbers: Sequence[int]) -> None:
        """`numbers` has the place of each of the layer's arrays among the operator's."""
        self.layer, self._nbytes = layer, 0
        self._bindings = [(number, 0) for number in numbers]
        self._before: list[Launch] = []
        self._after: list[Launch] = []

    def put_channels_last(self, number: int) -> None:
        x, source = self.layer.arrays[number], self._bindings[number]
        if x.strides[1] != 1 and x.shape[1] > 1:
            copy = Strided.dense(x.spec, CHANNELS_LAST)
            destination = self._move(number, copy)
            self._before += self._loop("copy", x, copy, source, destination)

    def pad_x(self) -> None:
        x, source, old = self.layer.arrays[0], self._bindings[0], self.layer.windows
        windows = [w._replace(size=w.before + w.size + w.after, before=0, after=0) for w in old]
        spec = Spec((*x.shape[:2], *(w.size for w in windows)), x.dtype)
        copy = Strided.dense(spec, x.memory_order())
        array, start = whole = self._move(0, copy)
        start += sum(w.before * step for w, step in zip(old, copy.byte_strides[2:], strict=True))
        # The imaginary part of a real number is zero.
        self._before += self._loop("imag", Strided((), x.dtype, ()), copy, source, whole)
        self._before += self._loop(
            "copy", x, x._replace(strides=copy.strides), source, (array, start)
        )
        self.layer = self.layer._replace(windows=windows)

    def sum_parts(self, number: int, parts: int) -> None:
        """Have a dense result written as several, one after another, and add them up at the end."""
        result, destination = self.layer.arrays[number].spec, self._bindings[number]
        if parts > 1:
            stack = Strided.dense(Spec((parts, result.size), result.dtype), (0, 1))
            self._bindings[number] = source = self._reserve(stack.spec.nbytes)
            total = stack._replace(shape=(1, result.size))
            computation = Computation(
                (result.dtype,), (Term("sum", (0,), result.dtype, True),), (1,)
            )
            loop = LoopFusion(computation, stack.shape, (0,))
            launches = fused.plan(
                self.layer.target, [stack], [total], loop, may_split_reductions=False
            )
            self._after += [launch._replace(buffers=(source, destination)) for launch in launches]

    def launches(self, main: Launch) -> list[Launch]:
        every = (*self._before, main._replace(buffers=tuple(self._bindings)), *self._after)
        return [launch._replace(workspace_bytes=self._nbytes) for launch in every]

    def _reserve(self, nbytes: int) -> Binding:
        start = ceil_div(self._nbytes, CACHE_LINE) * CACHE_LINE
        self._nbytes = start + nbytes
        return len(self._bindings), start

    def _move(self, number: int, copy: Strided) -> Binding:
        arrays = [copy if n == number else x for n, x in enumerate(self.layer.arrays)]
        self.layer = self.layer._replace(arrays=arrays)
        self._bindings[number] = self._reserve(copy.spec.nbytes)
        return self._bindings[number]

    def _loop(self, term: str, x: Strided, y: Strided, *buffers: Binding) -> list[Launch]:
        computation = Computation((x.dtype,), (Term(term, (0,), x.dtype),), (1,))
        launches = fused.plan(self.layer.target, [x], [y], LoopFusion(computation, y.shape))
        return [launch._replace(buffers=buffers) for launch in launches]
