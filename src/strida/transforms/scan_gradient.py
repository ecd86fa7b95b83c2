"""The gradient of a scan, which is another scan that runs from the last step to the first.

The forward scan also stacks what each step was carried, and the results of its products. A backward
step reads those and computes the rest again, which fuses and so costs less than loading it would.
Dead code removal drops the stacks that the backward scan turns out not to read.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from strida import compiler
from strida.compiler.control import Scan
from strida.compiler.ir import Builder, Function, Node, Value, number, rewritten
from strida.core.dims import estimate, is_surely_same
from strida.core.spec import Spec
from strida.functions.arranging import concat
from strida.functions.creation import zeros
from strida.functions.views import broadcast_to
from strida.ops import traits
from strida.ops.attributes import Permutation
from strida.ops.derivatives import ALL_INPUTS, Derivative, Gradients, Saving
from strida.ops.emitting import Operators
from strida.tensor.symbolic import tracing
from strida.tensor.tensor import Tensor
from strida.transforms.recorder import Recorder
from strida.transforms.subgraphs import emit_all, emit_scan, replay, replayed_values
from strida.transforms.tape import Tape

# These are linear in their one input, so a sum over the steps can be taken before them.
REARRANGING = frozenset({"reshape", "permute_dims", "embed"})
DEEPEST_SEARCH = 12  # For products, among the nodes that make a capture's gradient.


def _with_saved_state(specs: Sequence[Spec], scan: Scan) -> Saving:
    """The scan with further stacked results, which its gradient reads."""
    body, _, carried, scanned = scan
    varying = _depending_on(body.inputs[: carried + scanned], body.nodes)
    costly = [node.outputs[0] for node in body.nodes if node.op in traits.PRODUCT]
    state = [*body.inputs[:carried], *filter(varying.__contains__, costly)]
    more = [value for value in state if value not in body.outputs[carried:]]
    return Saving(scan._replace(body=Function(body.inputs, body.nodes, [*body.outputs, *more])))


def _depending_on(sources: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


class _BackwardStep:
    """One step's forward and backward passes, as the nodes of a recorder.

    `active` has the positions of the inputs that depend on what is differentiated, and `used`
    those of the results that get a gradient.
    """

    def __init__(self, body: Function, active: set[int], used: set[int]) -> None:
        self.recorder, tape, self.active = Recorder(is_nested=True), Tape(), active
        self.primals = [self.recorder.input(value.spec) for value in body.inputs]
        self.seeds = {n: self.recorder.input(body.outputs[n].spec) for n in sorted(used)}
        tracked = {n: tape.track(self.primals[n]) for n in sorted(active)}
        with tracing(self.recorder):
            with tracing(tape):
                given = [tracked.get(n, x) for n, x in enumerate(self.primals)]
                tensors = replayed_values(body, given)
            numbers = [tape.number_of(tensors[value]) for value in body.outputs]
            seeds: dict[int, Tensor] = {}
            for n, dy in self.seeds.items():
                if (key := numbers[n]) is not None:
                    seeds[key] = seeds[key] + dy if key in seeds else dy
            found = tape.backward(seeds, keep=False)
        value_of = self.recorder.value_of
        self.active_results = {n for n, key in enumerate(numbers) if key is not None}
        self.results = [value_of(tape.primal_of(tensors[value])) for value in body.outputs]
        self.gradients = {
            n: value_of(found[x._number]) for n, x in tracked.items() if x._number in found
        }


def _backward_step(scan: Scan, active: set[int], used: set[int]) -> _BackwardStep:
    """Both sets spread through the carry from one step to the next, so trace until they settle."""
    carries = set(range(scan.carried))
    while True:
        step = _BackwardStep(scan.body, active, used)
        more_active, more_used = step.active_results & carries, step.gradients.keys() & carries
        if more_active <= active and more_used <= used:
            return step
        active, used = active | more_active, used | more_used


class _Term(NamedTuple):
    """A part of one step's gradient for a capture: a value, or the product of two matrices."""

    factors: tuple[Value, ...]
    then: tuple[Node, ...]  # What rearranges it, in order.

    @property
    def is_product(self) -> bool:
        return len(self.factors) == 2


def _terms(
    value: Value, builder: Builder, varying: set[Value], then: tuple[Node, ...] = (), depth: int = 0
) -> list[_Term]:
    """A value as a sum of terms, split up only as far as that lays products bare."""
    node, terms = builder.producers.get(value), []
    if node is None or depth == DEEPEST_SEARCH:
        pass
    elif node.op == "matmul" and varying.issuperset(node.inputs) and _is_thin(*node.inputs):
        terms = [_Term(node.inputs, then)]
    elif node.op in REARRANGING and len(node.inputs) == 1:
        terms = _terms(node.inputs[0], builder, varying, (node, *then), depth + 1)
    elif node.op == "add" and all(x.spec == value.spec for x in node.inputs):
        terms = [t for x in node.inputs for t in _terms(x, builder, varying, then, depth + 1)]
    return terms if any(term.is_product for term in terms) else [_Term((value,), then)]


def _is_thin(a: Value, b: Value) -> bool:
    """A product over a long axis is efficient in the loop, and its factors are large to keep."""
    if not len(a.shape) == len(b.shape) == 2:
        return False
    rows, depth, columns = map(estimate, (*a.shape, b.shape[1]))
    return depth <= max(rows, columns)


class _BackwardScan:
    """Collects the inputs and results of the backward scan, and then applies it."""

    def __init__(self, step: _BackwardStep, length: int) -> None:
        self.builder, self.length = step.recorder.builder, length
        # Each maps an input of the body to the tensor that feeds it.
        self.carried: dict[Value, Tensor] = {}
        self.scanned: dict[Value, Tensor] = {}
        self.captured: dict[Value, Tensor] = {}
        self.next_carried: list[Value] = []
        self.stacked: list[Value] = []
        self.loaded: dict[Value, Value] = {}  # A forward value, and the input that replaces it.

    def carry(self, value: Value, start: Tensor, following: Value) -> None:
        self.carried[value] = start
        self.next_carried.append(following)

    def load(self, value: Value, stack: Tensor) -> None:
        if value in self.builder.producers and value not in self.loaded:
            self.loaded[value] = Value(value.spec)
            self.scanned[self.loaded[value]] = stack

    def stack(self, value: Value) -> Value:
        if value not in self.stacked:
            self.stacked.append(value)
        return value

    def sum_over_steps(self, term: _Term, like: Tensor) -> _Term:
        """The same term, with factors that name results of the scan."""
        if term.is_product:
            a, b = term.factors
            a = self.builder.add("permute_dims", a, attributes=Permutation((1, 0)))
            return term._replace(factors=(self.stack(a), self.stack(b)))
        (value,) = term.factors
        total = Value(value.spec)
        self.carry(total, _zeros(value.spec, like), self.builder.add("add", total, value))
        return term._replace(factors=(total,))

    def apply(self) -> tuple[dict[Value, Tensor], dict[Value, Tensor]]:
        """The last carried values by their inputs, and the stacks, with the last step first."""

        def loading(_: Builder, node: Node) -> list[Value] | None:
            is_loaded = all(value in self.loaded for value in node.outputs)
            return [self.loaded[value] for value in node.outputs] if is_loaded else None

        feeds = self.carried | {v: x[::-1] for v, x in self.scanned.items()} | self.captured
        body = Function(list(feeds), self.builder.nodes, [*self.next_carried, *self.stacked])
        body = compiler.passes.remove_dead_code(
            compiler.passes.simplify_views(rewritten(body, loading))
        )
        count = len(self.carried)
        results = emit_scan(list(feeds.values()), Scan(body, self.length, count, len(self.scanned)))
        return (
            dict(zip(self.carried, results[:count], strict=True)),
            dict(zip(self.stacked, results[count:], strict=True)),
        )


def _zeros(spec: Spec, like: Tensor) -> Tensor:
    return broadcast_to(zeros((), dtype=spec.dtype, device=like._peer_device), spec.shape)


def _total(term: _Term, ends: Mapping[Value, Tensor], stacks: Mapping[Value, Tensor]) -> Tensor:
    if term.is_product:  # The steps lengthen the axis that is summed over.
        a, b = (
            stacks[v].reshape(stacks[v].shape[0] * v.shape[0], v.shape[1]) for v in term.factors
        )
        total = a.mT @ b
    else:
        total = ends[term.factors[0]]
    for node in term.then:
        (total,) = emit_all(node.op, [total], node.attributes)
    return total


def _scan_gradient(
    f: Operators,
    dy: Tensor,
    incoming: Sequence[Tensor],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    are_wanted: Sequence[bool],
    are_used: Sequence[bool],
    scan: Scan,
) -> Gradients:
    wanted, used = (
        {n for n, is_so in enumerate(flags) if is_so} for flags in (are_wanted, are_used)
    )
    found = _gradients(_ForwardScan(scan, inputs, results), incoming, wanted, used, scan.carried)
    return tuple(found.get(n) if n in wanted else None for n in range(len(inputs)))


class _ForwardScan(NamedTuple):
    """A scan that has run, with the stacks that `_with_saved_state` added."""

    scan: Scan
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]

    def carried_in(self, n: int) -> Tensor:
        """What each step got as this carried value."""
        body = self.scan.body
        return self.results[body.outputs.index(body.inputs[n], self.scan.carried)]

    def last_inputs(self) -> list[Tensor]:
        carried, stop = self.scan.carried, self.scan.carried + self.scan.scanned
        stacks = [*map(self.carried_in, range(carried)), *self.inputs[carried:stop]]
        return [*(x[-1] for x in stacks), *self.inputs[stop:]]

    def without_last_step(self) -> "_ForwardScan":
        """Its last carried values are not kept up, since no gradient reads them."""
        _, length, carried, scanned = self.scan
        inputs = [x[:-1] if 0 <= n - carried < scanned else x for n, x in enumerate(self.inputs)]
        results = [*self.results[:carried], *(y[:-1] for y in self.results[carried:])]
        return _ForwardScan(self.scan._replace(length=length - 1), inputs, results)


def _gradients(
    forward: _ForwardScan, incoming: Sequence[Tensor], wanted: set[int], used: set[int], peels: int
) -> dict[int, Tensor]:
    """By the positions of the inputs. Up to `peels` of the last steps may be taken apart.

    The last step may compute a carry that nothing uses. In the backward scan that would get a
    gradient of zero, which an infinite derivative would turn into NaN for every earlier step.
    """
    scan, body = forward.scan, forward.scan.body
    step = _backward_step(scan, wanted, used)
    is_needed = peels and _nodes_for(body, used) != _nodes_for(body, step.seeds)
    if not is_needed or scan.length == 0 or is_surely_same(scan.length, 1):
        return _by_backward_scan(forward, incoming, step, wanted)
    last = _of_last_step(forward, incoming, step.active, used)
    carries = range(scan.carried)
    earlier = [
        last.get(n, _zeros(Spec(dy.shape, dy.dtype), dy)) if n in carries else dy[:-1]
        for n, dy in enumerate(incoming)
    ]
    used = used.difference(carries) | (last.keys() & carries)
    found = _gradients(forward.without_last_step(), earlier, wanted, used, peels - 1)
    for n in wanted.difference(carries) & (found.keys() | last.keys()):
        x = forward.inputs[n]
        nothing = _zeros(Spec(x.shape, x.dtype), x)
        if n < scan.carried + scan.scanned:
            found[n] = concat([found.get(n, nothing[:-1]), last.get(n, nothing[-1])[None]])
        else:
            found[n] = found.get(n, nothing) + last.get(n, nothing)
    return found


def _nodes_for(body: Function, results: Iterable[int]) -> int:
    """How many nodes these results need."""
    needed = Function(body.inputs, body.nodes, [body.outputs[n] for n in results])
    return len(compiler.passes.remove_dead_code(needed).nodes)


def _of_last_step(
    forward: _ForwardScan, incoming: Sequence[Tensor], active: set[int], used: set[int]
) -> dict[int, Tensor]:
    step = _BackwardStep(forward.scan.body, active, used)
    seeds = [incoming[n] if n < forward.scan.carried else incoming[n][-1] for n in step.seeds]
    recorder = step.recorder
    function = Function(recorder.inputs, recorder.builder.nodes, list(step.gradients.values()))
    results = replay(compiler.passes.remove_dead_code(function), [*forward.last_inputs(), *seeds])
    return dict(zip(step.gradients, results, strict=True))


def _by_backward_scan(
    forward: _ForwardScan, incoming: Sequence[Tensor], step: _BackwardStep, wanted: set[int]
) -> dict[int, Tensor]:
    (_, length, carried, scanned), inputs, _ = forward
    backward = _BackwardScan(step, length)
    _feed(backward, step, forward, incoming)

    builder, terms = backward.builder, {}
    varying = _depending_on([*backward.carried, *backward.scanned], builder.nodes)
    for n, value in step.gradients.items():
        if n >= carried + scanned:
            parts = _terms(value, builder, varying)
            terms[n] = [backward.sum_over_steps(term, inputs[n]) for term in parts]
        elif n >= carried:
            backward.stack(value)
    ends, stacks = backward.apply()

    def gradient(n: int) -> Tensor:
        if n < carried:
            return ends[step.seeds[n]._value]
        if n < carried + scanned:
            return stacks[step.gradients[n]][::-1]
        first, *others = (_total(term, ends, stacks) for term in terms[n])
        return sum(others, first)

    return {n: gradient(n) for n in sorted(wanted & step.gradients.keys())}


def _feed(
    backward: _BackwardScan, step: _BackwardStep, forward: _ForwardScan, incoming: Sequence[Tensor]
) -> None:
    """Give the backward scan what the forward one read and stacked, and its results' gradients."""
    (_, _, carried, scanned), inputs, results = forward
    for n, x in enumerate(step.primals):
        if n < carried:
            backward.scanned[x._value] = forward.carried_in(n)
        else:
            (backward.scanned if n < carried + scanned else backward.captured)[x._value] = inputs[n]
    for value, stack in zip(step.results[carried:], results[carried:], strict=True):
        backward.load(value, stack)
    for n, dy in step.seeds.items():
        if n >= carried:
            backward.scanned[dy._value] = incoming[n]
        else:
            nothing = backward.builder.broadcast(number(0, dy.dtype), dy.shape)
            backward.carry(dy._value, incoming[n], step.gradients.get(n, nothing))


SCAN_DERIVATIVE = Derivative(
    "dys xs ys wanted used attributes", _scan_gradient, of=ALL_INPUTS, saving=_with_saved_state
)
