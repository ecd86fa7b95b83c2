"""Takes a session's repeated run straight to its program.

Checking the feeds and finding the program takes longer than a small model does. All of that depends
only on the feeds' names, shapes, types and strides, so a run that was one program is remembered by
those.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strida.core.dtypes import Array
from strida.onnx.description import OnnxGraph, OnnxNode
from strida.onnx.importer import Values
from strida.onnx.runner import RunHooks, Segment, SegmentEnd, is_option
from strida.runtime.executable import Executable
from strida.tensor.tensor import Tensor, is_plain
from strida.transforms import trees


class DirectCall(NamedTuple):
    executable: Executable
    inputs: tuple[str, ...]  # The feed for each of the program's inputs.
    outputs: tuple[int, ...]  # The program's result for each output that was asked for.

    def __call__(self, feeds: Mapping[str, object]) -> list[Array]:
        results = self.executable.run([feeds[name] for name in self.inputs])
        return [results[position] for position in self.outputs]


def deciding_inputs(graph: OnnxGraph) -> frozenset[str]:
    """The inputs whose values may choose a branch, and with it the program."""
    has_branches = any(node.op == "If" for node in graph.nodes)
    return frozenset(x.name for x in graph.inputs if has_branches and is_option(x))


def signature(
    outputs: Sequence[str] | None, feeds: Mapping[str, object], deciding: frozenset[str]
) -> Hashable:
    """None unless the feeds are a dict of plain NumPy arrays."""
    if type(feeds) is not dict:
        return None
    key: list[object] = [tuple(outputs) if outputs else None]
    for name, x in feeds.items():
        if type(x) is not np.ndarray:
            return None
        key += (name, x.shape, x.dtype, x.strides, name in deciding and x.tobytes())
    return tuple(key)


class Observer(RunHooks):
    """Watches one run, to tell whether a direct call would do the same."""

    def __init__(self) -> None:
        self._segments: list[tuple[Segment, int, Values, Values]] = []
        self._has_host_step = False

    def segment(self, segment: Segment, start: int, given: Values) -> tuple[Values, SegmentEnd]:
        made, end = segment(start, given)
        self._segments.append((segment, start, dict(given), made))
        return made, end

    def host_step(self, node: OnnxNode, run: Callable[[], Values]) -> Values:
        self._has_host_step = True
        return run()

    def direct_call(
        self, feeds: Mapping[str, object], checked: Mapping[str, object], results: Sequence[object]
    ) -> DirectCall | None:
        """`checked` has the tensor that each feed became."""
        if self._has_host_step or len(self._segments) != 1:
            return None
        ((segment, start, given, made),) = self._segments
        names = {id(x): name for name, x in checked.items() if _is_unchanged(x, feeds.get(name))}
        positions = {id(y): position for position, y in enumerate(_tensors(made))}
        try:
            inputs = tuple(names[id(x)] for x in _tensors(given))
            outputs = tuple(positions.pop(id(y)) for y in results)  # Each only once.
        except KeyError:  # An output is a feed or a constant, say.
            return None
        return DirectCall(segment.executable(start, given), inputs, outputs)


def _tensors(values: Values) -> list[Tensor]:
    return [leaf for leaf in trees.flatten(values)[0] if isinstance(leaf, Tensor)]


def _is_unchanged(x: object, feed: object) -> bool:
    """Whether the tensor is the feed's own memory, and no copy that kernels can address."""
    if not (isinstance(x, Tensor) and is_plain(x) and isinstance(feed, np.ndarray)):
        return False
    return (x._array.ctypes.data, x._array.strides) == (feed.ctypes.data, feed.strides)
