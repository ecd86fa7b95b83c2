"""ONNX's branches and loops.

In a graph each becomes a `cond`, `while_loop` or `scan` node. That needs subgraphs that can be
traced once and keep their shapes. Any other loop runs in Python, and any other branch is chosen by
a specialised value.
"""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Sequence

import strida as sd
from strida.compiler.ir import Function
from strida.compiler.passes.dead_code import live_results, remove_dead_code, values_behind
from strida.core import limits
from strida.core.errors import ShapeError, StridaError
from strida.core.spec import Spec
from strida.functions.types import cast
from strida.onnx.operators.arranging import checked_lengths
from strida.onnx.operators.subgraphs import OnnxSubgraph, TracedStep, tensors_only, traced_step
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import (
    OnnxValue,
    concrete_if_known,
    filled,
    is_known,
    number,
    on_host,
    specialised,
    tensor,
)
from strida.tensor.symbolic import allows_graph_breaks
from strida.tensor.tensor import Tensor
from strida.transforms.recorder import lifted
from strida.transforms.subgraphs import find_traced

OPEN_COUNT = 2**31 - 1  # Exporters write this, or more, for a loop that only its condition ends.


@operator("If")
def branch(
    condition: Tensor, *, then_branch: OnnxSubgraph, else_branch: OnnxSubgraph
) -> tuple[OnnxValue, ...]:
    if not is_known(condition) and not allows_graph_breaks():
        return tuple(sd.cond(condition, then_branch.run, else_branch.run))
    # A branch may fail only because these shapes are meant for the other. If the data does choose
    # it, tracing it for the specialised condition raises its error again.
    if not is_known(condition):
        with contextlib.suppress(StridaError):
            return tuple(
                sd.cond(
                    condition,
                    lambda: tensors_only(then_branch.run()),
                    lambda: tensors_only(else_branch.run()),
                )
            )
    return tuple((then_branch if number(condition) else else_branch).run())


@operator("Loop")
def loop(
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *state: OnnxValue,
    body: OnnxSubgraph,
) -> tuple[OnnxValue, ...]:
    """As in onnxruntime, the body's condition counts even if the node has none to start with."""
    if condition is None and trips is not None and is_known(trips) and _is_refused(number(trips)):
        raise limits.too_many_iterations()
    results = None
    if body.is_in_graph(trips, condition, *state):
        results = _loop_in_graph(trips, condition, state, body)
    return _loop_in_python(trips, condition, state, body) if results is None else tuple(results)


def _is_refused(trips: int | Tensor) -> bool | Tensor:
    """Whether a loop that has only this count would pass the limit."""
    return (min(limits.most_iterations(), OPEN_COUNT) < trips) & (trips < OPEN_COUNT)


def _loop_in_python(
    trips: Tensor | None, condition: Tensor | None, state: Sequence[OnnxValue], body: OnnxSubgraph
) -> tuple[OnnxValue, ...]:
    goes_on = tensor(True) if condition is None else condition
    count, most = None if trips is None else on_host(trips).item(), limits.most_iterations()
    slices = []
    for n in itertools.count() if count is None else range(count):
        if not on_host(goes_on).item():
            break
        if n == most or (condition is None and count is not None and _is_refused(count)):
            raise limits.too_many_iterations()
        body.allow_unrolling(n + 1, *state)
        first, *results = body.run(tensor(n, sd.int64), goes_on, *state)
        (goes_on,), state = tensors_only([first]), results[: len(state)]
        slices.append(results[len(state) :])
    return *state, *body.stacked(slices, len(body.outputs) - len(state) - 1)


def _loop_in_graph(
    trips: Tensor | None, condition: Tensor | None, state: Sequence[OnnxValue], body: OnnxSubgraph
) -> list[Tensor] | None:
    """A scan if the count can be known now, or else a while_loop if there is nothing to stack."""
    true = filled(True, () if condition is None else condition.shape, sd.bool)

    def iteration(index: Tensor, *state: Tensor) -> list[Tensor]:
        goes_on, *results = tensors_only(body.run(index, true, *state))
        return [index + 1, *results[: len(state)], _flag(goes_on), *results[len(state) :]]

    if (step := traced_step(iteration, [tensor(0, sd.int64), *state])) is None:
        return None
    has_stacks = len(step.function.outputs) > len(step.start) + 1
    has_known_bounds = all(x is None or is_known(x) for x in (trips, condition))
    if has_stacks or has_known_bounds:
        counter = _counter(step)
        # Counting ahead compiles and runs a loop, which only stacks and gradients call for.
        if counter and (has_stacks or not allows_graph_breaks() or _never_stops(counter)):
            count = _count(counter, trips, condition)
            return _counted_loop(step, count) if count else None
    return None if has_stacks else _open_loop(step, trips, condition)[1:]


def _flag(x: Tensor) -> Tensor:
    return cast(x, sd.bool).reshape(())


def _counter(step: TracedStep) -> TracedStep | None:
    """The part of a loop's step that decides when it stops, unless that reads traced data."""
    whole, carried = step.function, len(step.start)
    outputs = [whole.outputs[n] for n in live_results(whole, carried, {0, carried})]
    read = values_behind(outputs, whole.nodes)
    given = zip(whole.inputs, [*step.start, *step.captured], strict=True)
    feeds = {value: concrete_if_known(x) for value, x in given if value in read}
    if not all(map(is_known, feeds.values())):
        return None
    function = remove_dead_code(Function(list(feeds), whole.nodes, outputs))
    tensors, carried = list(feeds.values()), len(outputs) - 1
    return TracedStep(function, tensors[:carried], tensors[carried:])


def _never_stops(counter: TracedStep) -> bool:
    goes_on = counter.function.outputs[-1].data
    return goes_on is not None and bool(goes_on)


def _count(counter: TracedStep, trips: Tensor | None, condition: Tensor | None) -> int:
    """The number of iterations. The run is specialised for the two bounds, if they are traced."""
    most = limits.most_iterations()
    count = most + 1 if trips is None else max(math.trunc(number(trips)), 0)
    if not count or (condition is not None and not number(condition)):
        return 0
    if condition is None and trips is not None and _is_refused(count):
        raise limits.too_many_iterations()
    if not _never_stops(counter):
        count = _counted_ahead(counter, int(min(count, 2**63 - 1)))
    if count > most:
        raise limits.too_many_iterations()
    return count


def _counted_ahead(counter: TracedStep, most: int) -> int:
    """By running the counter, which takes numbers in place of symbolic extents."""
    start, captured = ([tensor(specialised(x)) for x in each] for each in counter[1:])
    concrete = TracedStep(counter.function, start, captured)
    run = sd.jit(lambda bound: _open_loop(concrete, bound, tensor(True))[0])
    # In a context of its own, so that it runs and does not join the trace.
    return int(contextvars.Context().run(run, tensor(most, sd.int64)).item())


def _counted_loop(step: TracedStep, count: int) -> list[Tensor]:
    def iteration(carry: list[Tensor], _: None) -> tuple[list[Tensor], list[Tensor]]:
        carry, (_goes_on, *slices) = step.apply(carry)
        return carry, slices

    (_index, *state), stacks = sd.scan(iteration, step.start, length=count)
    return [*state, *stacks]


def _open_loop(step: TracedStep, trips: Tensor | None, condition: Tensor | None) -> list[Tensor]:
    """The last carried values, of which the first counts the iterations."""
    bound = None if trips is None else cast(trips, sd.int64).reshape(())
    start = tensor(True) if condition is None else _flag(condition)
    if condition is None and bound is not None and not is_known(bound):
        start = _within_limit(bound)

    def holds(carry: list[Tensor]) -> Tensor:
        return carry[-1] if bound is None else carry[-1] & (carry[0] < bound)

    def iteration(carry: list[Tensor]) -> list[Tensor]:
        carry, goes_on = step.apply(carry[:-1])
        return [*carry, *goes_on]

    # A loop that starts from concrete values would run its first iterations as it is traced.
    beside = find_traced([*step.start, *step.captured, bound, start])
    return sd.while_loop(holds, iteration, [*step.start, lifted(start, beside)])[:-1]


def _within_limit(trips: Tensor) -> Tensor:
    """True. A count that is refused makes an empty loop run into the limit, which is quick."""
    excess = sd.where(_is_refused(trips), trips, 0)
    return sd.while_loop(lambda left: left > 0, lambda left: left - 1, excess) == 0


@operator("Scan")
def scan(
    *inputs: Tensor,
    body: OnnxSubgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> tuple[OnnxValue, ...]:
    state, xs = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    if opset < 9:
        return tuple(_scan_batch(body, state[0], state[1:], xs, directions))
    for n, axis in enumerate(scan_input_axes):
        xs[n] = sd.moveaxis(xs[n], axis, 0)
    ends, stacks = _scan(body, state, _directed(xs, scan_input_directions))
    stacks = _directed(stacks, scan_output_directions)
    for n, axis in enumerate(scan_output_axes):
        stacks[n] = sd.moveaxis(stacks[n], 0, axis)
    return *ends, *stacks


def _directed(tensors: Sequence[Tensor], directions: Sequence[int]) -> list[Tensor]:
    pairs = itertools.zip_longest(tensors, directions)
    return [x[::-1] if is_backward else x for x, is_backward in pairs]


def _scan_step(
    body: OnnxSubgraph, state: Sequence[Tensor], xs: Sequence[Tensor], batch_axes: int = 0
) -> TracedStep | None:
    if 0 in xs[0].shape[: batch_axes + 1] or not body.is_in_graph(*state, *xs):
        return None
    start = [x[(0,) * batch_axes] for x in state] if batch_axes else state
    slices = [Spec(x.shape[batch_axes + 1 :], x.dtype) for x in xs]
    return traced_step(lambda *inputs: tensors_only(body.run(*inputs)), start, slices)


def _scan(
    body: OnnxSubgraph, state: Sequence[Tensor], xs: Sequence[Tensor]
) -> tuple[Sequence[Tensor], list[Tensor]]:
    if step := _scan_step(body, state, xs):
        ends, stacks = sd.scan(step.apply, step.start, xs)
        return ends, stacks
    body.allow_unrolling(xs[0].shape[0], *state, *xs)
    slices = []
    for x in zip(*map(sd.unstack, xs), strict=True):
        results = tensors_only(body.run(*state, *x))
        state = results[: len(state)]
        slices.append(results[len(state) :])
    return state, body.stacked(slices, len(body.outputs) - len(state))


def _scan_batch(
    body: OnnxSubgraph,
    lengths: Tensor | None,
    state: Sequence[Tensor],
    xs: Sequence[Tensor],
    directions: Sequence[int],
) -> list[Tensor]:
    """In opset 8 every input starts with a batch axis, and shorter sequences are padded."""
    batch, longest = xs[0].shape[:2]
    if any(x.shape[0] != batch for x in state) or any(x.shape[:2] != (batch, longest) for x in xs):
        given = ", ".join(str(x.shape) for x in (*state, *xs))
        raise ShapeError(f"its inputs must agree on the batch and the steps, but have {given}")
    lengths = filled(longest, (batch,), sd.int64) if lengths is None else lengths
    lengths = checked_lengths(lengths, batch, longest)
    if step := _scan_step(body, state, xs, batch_axes=1):
        sample = functools.partial(_scan_sample, step, directions)
        return sd.scan(lambda _, own: (None, sample(*own)), None, (lengths, state, xs))[1]
    samples = []
    for n, length in enumerate(on_host(lengths).tolist()):
        own = _directed([x[n, :length] for x in xs], directions)
        ends, stacks = _scan(body, [x[n] for x in state], own)
        rests = [sd.zeros((longest - length, *y.shape[1:]), dtype=y.dtype) for y in stacks]
        samples.append([*ends, *map(sd.concat, zip(stacks, rests, strict=True))])
    return list(map(sd.stack, zip(*samples, strict=True)))


def _scan_sample(
    step: TracedStep,
    directions: Sequence[int],
    length: Tensor,
    state: Sequence[Tensor],
    xs: Sequence[Tensor],
) -> list[Tensor]:
    """One padded sequence. Past its length the state stays, and the results are zeros."""
    padding = [filled(0, y.shape, y.dtype) for y in step.function.outputs[len(state) :]]

    def iteration(carry: list[Tensor], t: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        def run() -> tuple[list[Tensor], list[Tensor]]:
            pairs = itertools.zip_longest(xs, directions)
            return step.apply(carry, [x[length - 1 - t if is_back else t] for x, is_back in pairs])

        return sd.cond(t < length, run, lambda: (carry, padding))

    ends, stacks = sd.scan(iteration, list(state), sd.arange(xs[0].shape[0]))
    return [*ends, *stacks]


@operator("SequenceMap")
def map_sequence(
    first: list[Tensor], *others: OnnxValue, body: OnnxSubgraph
) -> tuple[list[Tensor], ...]:
    columns = [x if isinstance(x, list) else [x] * len(first) for x in others]
    rows = [tensors_only(body.run(*items)) for items in zip(first, *columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(len(body.outputs)))
