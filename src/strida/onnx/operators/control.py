"""Branches and loops."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import strida as sd
from strida.core import limits
from strida.core.onnx_types import CODES, dtype_named
from strida.onnx.description import NodeArg
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import IN_SEGMENT, number, on_host, tensor, unroll
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor

OPEN_COUNT = 2**31 - 1  # Exporters write this, or more, for a loop that only its condition ends.


class OnnxSubgraph(NamedTuple):
    """A subgraph, with the values that it captures."""

    run: Callable[..., list[Any]]
    outputs: Sequence[NodeArg]

    def stacked(self, turns: Sequence[Sequence[Tensor]], count: int) -> list[Tensor]:
        """Its last `count` outputs, over all the turns of a loop."""
        if turns:
            return [sd.stack(column) for column in zip(*turns, strict=True)]
        return [_empty(y) for y in self.outputs[len(self.outputs) - count :]]


def _empty(declared: NodeArg) -> Tensor:
    dtype = dtype_named(declared.element if declared.element in CODES else "float")
    return sd.empty((0, *(n if isinstance(n, int) else 0 for n in declared.shape)), dtype=dtype)


@operator("If")
def branch(
    condition: Tensor, *, then_branch: OnnxSubgraph, else_branch: OnnxSubgraph
) -> tuple[Any, ...]:
    if isinstance(condition, Symbolic) and not IN_SEGMENT.get():
        return tuple(sd.cond(condition, then_branch.run, else_branch.run))
    return tuple((then_branch if number(condition) else else_branch).run())


@operator("Loop")
def loop(
    trips: Any = None, condition: Any = None, *state: Any, body: OnnxSubgraph
) -> tuple[Any, ...]:
    """As in onnxruntime, the body's condition counts even if the node has none to start with."""
    goes_on, turns = tensor(True) if condition is None else condition, []
    most = limits.most_iterations()
    for turn in itertools.count() if trips is None else range(on_host(trips).item()):
        if not on_host(goes_on).item():
            break
        # Without a condition, the count says at once that the limit would be reached.
        if turn == most or (
            condition is None and trips is not None and most < on_host(trips).item() < OPEN_COUNT
        ):
            raise limits.too_many_iterations()
        unroll(turn + 1)
        goes_on, *results = body.run(tensor(turn, sd.int64), goes_on, *state)
        state = tuple(results[: len(state)])
        turns.append(results[len(state) :])
    return *state, *body.stacked(turns, len(body.outputs) - len(state) - 1)


@operator("Scan")
def scan(
    *inputs: Any,
    body: OnnxSubgraph,
    num_scan_inputs: int,
    directions: Any = (),
    scan_input_axes: Any = (),
    scan_input_directions: Any = (),
    scan_output_axes: Any = (),
    scan_output_directions: Any = (),
    opset: int,
) -> tuple[Tensor, ...]:
    if opset < 9:
        return _scan_each_sample(*inputs, body=body, count=num_scan_inputs, directions=directions)
    state, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for n, axis in enumerate(scan_input_axes):
        scanned[n] = sd.moveaxis(scanned[n], axis, 0)
    unroll(len(scanned[0]))
    turns = []
    for slices in zip(*map(sd.unstack, _turned(scanned, scan_input_directions)), strict=True):
        results = body.run(*state, *slices)
        state = tuple(results[: len(state)])
        turns.append(results[len(state) :])
    stacks = _turned(body.stacked(turns, len(body.outputs) - len(state)), scan_output_directions)
    for n, axis in enumerate(scan_output_axes):
        stacks[n] = sd.moveaxis(stacks[n], 0, axis)
    return *state, *stacks


def _turned(tensors: Sequence[Tensor], directions: Sequence[int]) -> list[Tensor]:
    pairs = itertools.zip_longest(tensors, directions)
    return [x[::-1] if is_backward else x for x, is_backward in pairs]


def _scan_each_sample(
    lengths: Any, *inputs: Tensor, body: OnnxSubgraph, count: int, directions: Any
) -> tuple[Tensor, ...]:
    """In opset 8 every input starts with a batch axis, and shorter sequences are padded."""
    samples, longest = [], inputs[-1].shape[1]
    for n in range(len(inputs[0])):
        length = longest if lengths is None else int(on_host(lengths)[n])
        own = [*(x[n] for x in inputs[:-count]), *(x[n, :length] for x in inputs[-count:])]
        results = scan(
            *own, body=body, num_scan_inputs=count, scan_input_directions=directions, opset=9
        )
        state, stacks = results[: len(inputs) - count], results[len(inputs) - count :]
        rests = [sd.zeros((longest - length, *y.shape[1:]), dtype=y.dtype) for y in stacks]
        samples.append([*state, *map(sd.concat, zip(stacks, rests, strict=True))])
    return tuple(map(sd.stack, zip(*samples, strict=True)))


@operator("SequenceMap")
def map_sequence(first: list[Tensor], *others: Any, body: OnnxSubgraph) -> tuple[list[Tensor], ...]:
    columns = [x if isinstance(x, list) else [x] * len(first) for x in others]
    turns = [body.run(*items) for items in zip(first, *columns, strict=True)]
    return tuple([turn[n] for turn in turns] for n in range(len(body.outputs)))
