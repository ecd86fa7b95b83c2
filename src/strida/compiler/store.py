"""Lowered programs in the disk cache, so that a new process neither traces nor plans.

An entry is a pickle. It is trusted as far as the machine code beside it is: only its owner can have
written it, and its key covers all of strida's source. It holds no weights, but recipes for them.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from strida import ops
from strida.compiler.folding import fold
from strida.compiler.ir import Node, Value, constant
from strida.compiler.lowering.packing import Packer
from strida.compiler.recipes import Folded, Packed, Source, is_transparent, place_of
from strida.core import limits, settings
from strida.core.device import Device
from strida.core.dims.binding import Binder, Rows
from strida.core.dtypes import Array
from strida.core.spec import Strided, spanned_bytes
from strida.kernel import cache
from strida.runtime.symbolic import SymbolicExecutable

MOST_PROGRAMS = 8  # Under one key.
MOST_BYTES = 16 * 2**20  # Of one.
# What a program depends on, beside the source that its kernels do.
SOURCES = ("compiler", "fft.py", "functions", "linalg.py", "nn", "onnx", "tensor", "transforms")

_Index: TypeAlias = list[tuple[Binder, str]]  # Each program's key, with the newest first.


class _Unstorable(Exception):
    """A large constant has no recipe, or a recipe gave other strides than the program expects."""


class ProgramStore:
    """The programs of one graph."""

    def __init__(
        self,
        digest: str,
        weights: Sequence[Array],
        device: Device,
        as_constant: Callable[[Array], Value],
    ) -> None:
        """`digest` stands for the graph and for those of its `weights` that are transparent.

        `as_constant` gives the value that a trace would have for an array, so that restored and
        traced programs share their packed weights.
        """
        self._weights, self._device, self._as_constant = weights, device, as_constant
        context = settings.allows_winograd(), limits.most_iterations(), cache.digest_of(SOURCES)
        self._prefix = f"program {digest} {device.identity} {context}".encode()

    def save(self, name: bytes, executable: SymbolicExecutable, details: object) -> None:
        """`details` are the caller's, and come back with the program."""
        program = executable.program
        try:
            recipes = self._without_weights(program.constants, program.recipes)
        except _Unstorable:
            return
        bare = program._replace(constants=(), recipes=())
        # The scope comes first, so that each expression follows its operands and none nests deeply.
        content = _pickled((executable.scope, bare, executable.pattern, recipes, details))
        if len(content) <= MOST_BYTES:
            key = self._key(name + content)
            cache.write(key, content)
            others = [entry for entry in self._index(name) if entry[1] != key]
            index = [(executable.binder, key), *others][:MOST_PROGRAMS]
            cache.write(self._key(name), pickle.dumps(index))

    def load(self, name: bytes, rows: Rows) -> tuple[SymbolicExecutable, Any, object] | None:
        """A program for these shapes and strides, its details, and constants to keep with it."""
        for binder, key in self._index(name):
            if binder.bind(rows) is None or (content := cache.read(key)) is None:
                continue
            scope, bare, pattern, recipes, details = pickle.loads(content)
            maker = _Maker(self._weights, self._as_constant, Packer(self._device))
            try:
                values = list(map(maker.made, recipes))
            except _Unstorable:
                continue
            program = bare._replace(constants=tuple([value.data for value in values]))
            maker.packer.finish(program)
            executable = SymbolicExecutable(program, self._device, scope, pattern, binder)
            return executable, details, maker.values
        return None

    def _key(self, name: bytes) -> str:
        return hashlib.sha256(self._prefix + name).hexdigest()

    def _index(self, name: bytes) -> _Index:
        content = cache.read(self._key(name))
        return [] if content is None else pickle.loads(content)

    def _without_weights(self, arrays: Sequence[Any], recipes: Sequence[Any]) -> list[Source]:
        """Each one's data gives way to its strides if it has a recipe, or to a weight's number."""
        numbers = {place_of(w): n for n, w in reversed(list(enumerate(self._weights)))}

        def stripped(data: Any, recipe: Any) -> Source:
            if type(recipe) is Folded:
                inputs = tuple(stripped(*source) for source in recipe.inputs)
                return Source(data.strides, recipe._replace(inputs=inputs))
            if type(recipe) is Packed:
                return Source(data.strides, recipe._replace(source=stripped(*recipe.source)))
            if (number := numbers.get(place_of(data))) is None and not is_transparent(data):
                raise _Unstorable
            given: Any = data if number is None else number
            return Source(given, None)

        return list(map(stripped, arrays, recipes))


class _Maker:
    """Follows recipes."""

    def __init__(
        self, weights: Sequence[Array], as_constant: Callable[[Array], Value], packer: Packer
    ) -> None:
        self.weights, self.as_constant, self.packer = weights, as_constant, packer
        self.values: list[Value] = []  # What is derived from one lives only as long as it does.

    def made(self, source: Source) -> Value:
        data, recipe = source
        if recipe is None:
            value = self._given(self.weights[data] if isinstance(data, int) else data)
        elif isinstance(recipe, Packed):
            value = self.packer.packed(recipe.launch, self.made(recipe.source), recipe.offset)
        else:
            value = self._folded(recipe)
        if recipe is not None and (value.data is None or value.data.strides != data):
            raise _Unstorable
        self.values.append(value)
        return value

    def _given(self, array: Array) -> Value:
        shared = self.as_constant(array)
        # A trace's copy leaves repeats out, but the program has these very strides.
        is_alike = shared.data is not None and shared.data.strides == array.strides
        return shared if is_alike else constant(array.view())

    def _folded(self, recipe: Folded) -> Value:
        inputs = tuple(map(self.made, recipe.inputs))
        specs = ops.get(recipe.op).infer([value.spec for value in inputs], recipe.attributes)
        results = fold(Node(recipe.op, inputs, recipe.attributes, tuple(map(Value, specs))))
        if results is None:
            raise _Unstorable
        return results[recipe.result]


def _pickled(value: object) -> bytes:
    """Arrays keep their strides, which a program has in its launches."""
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {
        np.ndarray: lambda x: (_strided_array, (spanned_bytes(x).tobytes(), Strided.of(x)))
    }
    pickler.dump(value)
    return file.getvalue()


def _strided_array(content: bytes, strided: Strided) -> Array:
    return strided.over(np.frombuffer(content, np.uint8).copy(), -strided.span()[0])
