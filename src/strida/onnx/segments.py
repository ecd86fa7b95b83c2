"""Traces and compiles the nodes between two graph breaks, with symbolic extents."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard
from weakref import WeakValueDictionary

from strida import compiler
from strida.compiler.recipes import watching_reads
from strida.core.cache import Cache
from strida.core.device import AnyArray, symbolic_if_possible
from strida.core.dims import Dim
from strida.core.dims.binding import Rows
from strida.core.dims.signature import Labels, Signature
from strida.core.dims.text import values_as_text
from strida.core.errors import ShapeError
from strida.core.spec import Spec
from strida.core.variants import Variants
from strida.onnx.description import OnnxGraph
from strida.onnx.digests import digest_of
from strida.onnx.importer import Importer, SpecialisedValue, Values
from strida.runtime.executable import Executable
from strida.runtime.symbolic import Programs, rows_of
from strida.tensor.devices import CPU
from strida.tensor.on_device import on_device
from strida.tensor.stored import from_device
from strida.tensor.symbolic import allow_graph_breaks, tracing
from strida.tensor.tensor import Tensor, as_array, wrap
from strida.transforms import trees
from strida.transforms.extents import elements_array
from strida.transforms.recorder import (
    Constants,
    Recorder,
    TracedExtents,
    shared_constant,
    tensor_of_elements,
)

if TYPE_CHECKING:
    from strida.compiler.store import ProgramStore

# Calls differ in kind by their types and by the values that are specialised.
MOST_KINDS, MOST_VARIANTS = 256, 32
FEWEST_STORED_NODES = 32  # A smaller graph is traced as soon as the disk cache's key is known.


class SegmentEnd(NamedTuple):
    position: int  # Of the first node that is not in the segment.
    specialised: str | None  # The value that this node needs, or None if it is a host step.
    is_last: bool = False


# From the position of the first node and the values that are read from there on, to the values
# that the segment makes for later nodes.
Importing: TypeAlias = Callable[[int, Values], tuple[Values, SegmentEnd]]


@dataclass(frozen=True)
class _Computed:
    """Stands for a result that the program gives."""

    labels: Labels | None  # Of its elements, if it holds extents, which later segments must know.


class Segment(NamedTuple):
    programs: Programs
    structure: trees.Structure
    results: list[object]  # The leaves.
    end: SegmentEnd
    labels: dict[str, Labels]  # Of the extents of what it makes.
    constants: object = None  # Of a stored one. Other programs share them while they live.


class SegmentCall(NamedTuple):
    segment: Segment
    executable: Executable
    inputs: list[AnyArray]

    def run(self) -> Values:
        return self.results_as_values(self.executable.run(self.inputs))

    def results_as_values(self, results: Sequence[AnyArray]) -> Values:
        device, made = self.executable.device, iter(results)

        def filled(leaf: object) -> object:
            if type(leaf) is not _Computed:
                return leaf
            x = wrap(next(made)) if device is CPU else from_device(device, next(made))
            return x if leaf.labels is None else SpecialisedValue(x, leaf.labels)

        values: Values = trees.unflatten(self.segment.structure, map(filled, self.segment.results))
        return values


class Segments:
    """The compiled segments of one graph."""

    def __init__(self, graph: OnnxGraph, importer: Importer, tune: bool) -> None:
        self._importer, self._device, self._tune = importer, importer.device, tune
        self._declared = [(x.name, x.shape) for x in graph.inputs]  # `bind` checks their numbers.
        self._is_symbolic = not tune  # Tuning times the kernels on one shape.
        self._variants: Cache[Hashable, Variants[Segment]] = Cache(MOST_KINDS)
        self._constants: Constants = WeakValueDictionary()
        # Which extents of each value may change. They are only advice, since guards check them all.
        self._labels: dict[str, Labels] = {x: [None] * w.ndim for x, w in graph.constants.items()}
        self._labels |= {x.name: _declared_labels(x.shape) for x in graph.inputs if x.has_shape}

    def call(self, start: int, given: Values, importing: Importing) -> SegmentCall:
        leaves, structure = trees.flatten(given)
        kind = (start, structure, *map(_kind_of, leaves))
        device, tensors = self._device, [x for x in leaves if isinstance(x, Tensor)]
        inputs = [as_array(x) if device is CPU else on_device(x, device) for x in tensors]
        integers = tuple([x.integers for x in leaves if _has_integers(x)])
        rows, variants = rows_of(inputs, integers), self._variants.get(kind)
        if variants is None:
            variants = self._variants.get_or_make(kind, lambda: Variants(MOST_VARIANTS))

        def make() -> Segment:
            segment = self._stored(kind, rows) or symbolic_if_possible(
                device,
                functools.partial(self._compiled, kind, start, given, importing),
                lambda each: each.programs.executable(rows),
            )
            self._note_labels(segment.labels)
            return segment

        segment = variants.find(lambda each: each if each.programs.find(rows) else None)
        segment = segment or variants.find_or_make(
            lambda each: each if each.programs.admits(rows) else None, make
        )
        return SegmentCall(segment, segment.programs.executable(rows), inputs)

    @functools.cached_property
    def _store(self) -> "ProgramStore | None":
        from strida.compiler.store import ProgramStore  # It loads the kernel language.

        importer, device = self._importer, self._device
        # A stored program's recipes make its constants in the host's memory.
        if not (self._is_symbolic and device.is_host) or len(importer.nodes) < FEWEST_STORED_NODES:
            return None
        digest, weights = digest_of(
            (self._declared, importer.nodes, list(importer.outputs), importer.constants)
        )
        as_constant = functools.partial(shared_constant, constants=self._constants)
        return ProgramStore(digest.hex(), weights, device, as_constant)

    def _stored(self, kind: Hashable, rows: Rows) -> Segment | None:
        if not self._store or not (found := self._store.load(digest_of(kind)[0], rows)):
            return None
        executable, details, constants = found
        return Segment(Programs(executable), *details)._replace(constants=constants)

    def _compiled(
        self, kind: Hashable, start: int, given: Values, importing: Importing, is_symbolic: bool
    ) -> Segment:
        signature = Signature(is_symbolic and self._is_symbolic)
        with watching_reads() as reads:
            segment = self._traced_or_explained(start, given, importing, signature)
        if self._store and not reads.has_opaque:
            assert isinstance(segment.programs, compiler.DynamicFunction)
            save = functools.partial(self._store.save, digest_of(kind)[0], details=segment[1:])
            segment.programs.on_lowered = save
        return segment

    def _traced_or_explained(
        self, start: int, given: Values, importing: Importing, signature: Signature
    ) -> Segment:
        try:
            return self._traced(start, given, importing, signature)
        except ShapeError:
            if not signature.scope.symbols:
                raise
            # The same error, with numbers in place of expressions.
            try:
                self._traced(start, given, importing, Signature(is_symbolic=False))
            except ShapeError as error:
                error.args = (f"{error} ({values_as_text(signature.scope)})",)
                raise error from None
            raise

    def _traced(
        self, start: int, given: Values, importing: Importing, signature: Signature
    ) -> Segment:
        leaves, structure = trees.flatten(given)
        names = [name for name, value in given.items() for _ in trees.flatten(value)[0]]
        scope = signature.scope if signature.is_symbolic else None
        recorder = Recorder(self._device, constants=self._constants, scope=scope)
        with tracing(recorder):
            allow_graph_breaks()
            for n, x in enumerate(leaves):
                if isinstance(x, Tensor):
                    shape = signature.add(x.shape, self._labels_of(names[n], x.ndim))
                    leaves[n] = recorder.input(Spec(shape, x.dtype))
            for n, x in enumerate(leaves):
                if _has_integers(x):
                    elements = elements_array(
                        signature.add(x.integers, x.labels or ()), x.tensor.shape
                    )
                    leaves[n] = tensor_of_elements(elements, x.tensor.dtype)
            made, end = importing(start, trees.unflatten(structure, leaves))
            results, structure = trees.flatten(made)
            function = recorder.function([y for y in results if isinstance(y, Tensor)])
        compiled = compiler.DynamicFunction(
            function,
            signature,
            self._device,
            tune=self._tune,
            row_major=range(len(function.outputs) if end.is_last else 0),
        )
        marked = list(_marked(start, results, end))
        return Segment(compiled, structure, marked, end, dict(_labels_of_results(start, made)))

    def _labels_of(self, name: str, ndim: int) -> Labels:
        """Any extent may change in a value without labels, such as a host step's result."""
        labels = self._labels.get(name)
        return labels if labels and len(labels) == ndim else _declared_labels([None] * ndim)

    def _note_labels(self, labels: dict[str, Labels]) -> None:
        """An extent that is 1 in this variant may have been a symbol in another."""
        for name, new in labels.items():
            old = self._labels.get(name, ())
            pairs = zip(new, old, strict=True)
            self._labels[name] = [a or b for a, b in pairs] if len(old) == len(new) else new


def _labels_of_results(start: int, made: Values) -> Iterator[tuple[str, Labels]]:
    for name, value in made.items():
        if isinstance(tensor := getattr(value, "tensor", value), Tensor):
            yield name, _labels_for(start, tensor.shape)


def _kind_of(leaf: object) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.ndim, leaf.dtype
    return (leaf.tensor.shape, leaf.tensor.dtype, None) if _has_integers(leaf) else leaf


def _has_integers(leaf: object) -> TypeGuard[SpecialisedValue]:
    return type(leaf) is SpecialisedValue and leaf.labels is not None


def _declared_labels(shape: Sequence[int | str | None]) -> Labels:
    """Unnamed extents of one axis share a label, so a decoder's many caches are planned once."""
    return [None if type(n) is int else str(n or f"axis{axis}") for axis, n in enumerate(shape)]


def _labels_for(start: int, extents: Sequence[object]) -> Labels:
    """Those that are one expression in this segment are one symbol in the next."""
    return [
        None
        if type(n) is not Dim
        else n.operands[0]
        if n.op == "symbol"
        else f"n{start}_{n.number}"
        for n in extents
    ]


def _marked(start: int, results: list[object], end: SegmentEnd) -> Iterator[object]:
    for y in results:
        if type(y) is TracedExtents and y.dtype.kind == "i" and not end.is_last:
            yield _Computed(_labels_for(start, y.elements.ravel().tolist()))
        else:
            yield _Computed(None) if isinstance(y, Tensor) else y
