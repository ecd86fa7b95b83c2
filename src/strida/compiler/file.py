"""The file of a saved program. docs/graphs.md gives the format."""

import hashlib
import json
import math
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strida import ops
from strida.compiler.ir import Builder, Function, Value, constant
from strida.core import dtypes, limits, shapes
from strida.core.dims import Dim, Expression, Scope, has_dims
from strida.core.dims.encoding import ExpressionWriter, read_expressions
from strida.core.dims.scope import Guard, Guards
from strida.core.dtypes import Array
from strida.core.errors import MALFORMED, DeviceError, DTypeError, ModelError, StridaError
from strida.core.files import saving
from strida.core.pool_config import AdaptiveConfig, PoolConfig
from strida.core.spec import UNKNOWN, Shape, Spec, stored_part
from strida.ops.attributes import Attributes, IntoView, UserOptions
from strida.ops.filtering import Window
from strida.ops.pooling.attributes import Pooling
from strida.ops.pooling.unpool import Unpooling

FilePath: TypeAlias = str | os.PathLike[str]

MAGIC = b"\x89STRIDA\n"
VERSION = 2  # A program without named extents needs only version 1, and is written as that.
# The magic bytes, the version, the lengths of the description and of the file, and a SHA-256.
HEADER = struct.Struct("<8sQQQ32s")
ALIGNMENT = 64
RECORDS: dict[str, type] = {
    kind.__name__: kind for kind in (AdaptiveConfig, PoolConfig, Pooling, Unpooling, Window)
}
# The file's names for the records' fields, where they differ from the fields' own.
STORED_NAMES = {"local_argmax": "tags"}
FIELD_NAMES = {stored: name for name, stored in STORED_NAMES.items()}


class Saved(NamedTuple):
    function: Function
    inputs: list[str]
    outputs: list[str]
    optimize: bool
    winograd: bool
    scope: Scope | None = None  # Of its named extents.
    guards: Guards = {}  # noqa: RUF012  (It is never changed.)


def _require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"it takes a file's path, not a {type(path).__name__}")


def write(path: FilePath, saved: Saved) -> None:
    _require_path(path)
    writer = _Writer()
    fields = {key: getattr(saved, key) for key in ("inputs", "outputs", "optimize", "winograd")}
    fields |= {"function": writer.function(saved.function), "constants": writer.constants}
    if saved.scope is not None:
        guards = [
            [writer.extents.row_of(saved.scope.expressions[number]), low, high, sorted(excluded)]
            for number, (low, high, excluded) in saved.guards.items()
        ]
        fields |= {"extents": writer.extents.table, "guards": guards}
    version = 1 if saved.scope is None else VERSION
    description = json.dumps(fields, allow_nan=False).encode()
    description += b" " * (-len(description) % ALIGNMENT)
    digest = hashlib.sha256(description)
    for blob in writer.blobs:
        digest.update(blob)
    length = HEADER.size + len(description) + writer.length
    with saving(path) as file:
        file.write(HEADER.pack(MAGIC, version, len(description), length, digest.digest()))
        file.writelines([description, *writer.blobs])


class _Writer:
    def __init__(self) -> None:
        self.constants: list[dict[str, object]] = []
        self.numbers: dict[Value, int] = {}
        self.blobs: list[memoryview | bytes] = []
        self.length = 0
        self.extents = ExpressionWriter()

    def function(self, function: Function) -> dict[str, object]:
        numbers = {value: n for n, value in enumerate(function.inputs)}

        def named(values: tuple[Value, ...]) -> list[int]:
            return [
                numbers[v] if v.data is None else -1 - self._constant(v, v.data) for v in values
            ]

        nodes = []
        for node in function.nodes:
            nodes.append([node.op, named(node.inputs), self._attribute(node.attributes)])
            if has_dims([value.shape for value in (*node.inputs, *node.outputs)]):
                nodes[-1].append([self._attribute(value.shape) for value in node.outputs])
            numbers.update({value: n for n, value in enumerate(node.outputs, len(numbers))})
        inputs = [[self._attribute(value.shape), value.dtype.name] for value in function.inputs]
        return {"inputs": inputs, "nodes": nodes, "outputs": named(function.outputs)}

    def _constant(self, value: Value, data: Array) -> int:
        if value not in self.numbers:
            self.numbers[value] = len(self.constants)
            part = stored_part(data)
            entry = {"shape": data.shape, "dtype": data.dtype.name, "stored": part.shape}
            self.constants.append(entry | {"offset": self.length})
            padding = bytes(-part.nbytes % ALIGNMENT)
            self.blobs += [part.ravel().view(np.uint8).data, padding]
            self.length += part.nbytes + len(padding)
        return self.numbers[value]

    def _attribute(self, value: object) -> object:
        kind = type(value).__name__
        if RECORDS.get(kind) is type(value):
            names = getattr(value, "_fields", None) or vars(value)
            fields = {STORED_NAMES.get(name, name): getattr(value, name) for name in names}
            return {kind: {name: self._attribute(item) for name, item in fields.items()}}
        if isinstance(value, UserOptions):
            return self._attribute(value.pairs)
        if isinstance(value, tuple):
            return [self._attribute(item) for item in value]
        if isinstance(value, Expression):
            return {"extent": self.extents.row_of(value)}
        if isinstance(value, slice):
            return {"slice": self._attribute((value.start, value.stop, value.step))}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, Function):
            return {"function": self.function(value)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        return value


def read(path: FilePath) -> Saved:
    _require_path(path)
    description, blobs = _checked_parts(path)
    with refusing(path):
        fields = json.loads(description)
        scope = Scope(is_replayed=True)
        extents = read_expressions(fields.get("extents", ()), scope)
        with scope.visiting():  # A replay checks the shape rules again, so they need no guards.
            reader = _FunctionReader(fields["constants"], blobs, extents)
            function = reader.function(fields["function"])
        _restore_guards(scope, function, extents, fields.get("guards", ()))
        optimize, winograd = [bool(fields[key]) for key in ("optimize", "winograd")]
        saved = Saved(function, fields["inputs"], fields["outputs"], optimize, winograd, scope)
        if (len(saved.inputs), len(saved.outputs)) != (len(function.inputs), len(function.outputs)):
            raise ValueError("its names do not match its inputs and outputs")
        for names in (saved.inputs, saved.outputs):
            if len({name for name in names if type(name) is str}) != len(names):
                raise ValueError("its names are not distinct strings")
    return saved


def _restore_guards(scope: Scope, function: Function, extents: list[Any], guards: Any) -> None:
    fed: list[Any] = [n for x in function.inputs for n in x.shape if isinstance(n, Dim)]
    if {n.number for n in fed} != {n.number for n in scope.symbols.values()}:
        raise ValueError("its inputs' extents are not its symbols")
    for row, low, high, excluded in guards:
        if not all(type(n) is int for n in (low or 0, high or 0, *excluded)):
            raise ValueError("a guard's bounds are not integers")
        scope.home.require(extents[row].number, Guard(low, high, frozenset(excluded)))


@contextmanager
def refusing(path: FilePath) -> Iterator[None]:
    """Blame the file for what goes wrong in building or planning its graph."""
    try:
        yield
    except DeviceError:
        raise
    except StridaError as error:
        raise ModelError(f"{path} holds a graph that cannot be built: {error}") from None
    except (*MALFORMED, MemoryError, RecursionError) as error:
        raise ModelError(f"{path} is not a valid program: {error!r}") from None


def _checked_parts(path: FilePath) -> tuple[bytes, Array]:
    try:
        with open(os.fspath(path), "rb") as file:
            header, size = file.read(HEADER.size), os.fstat(file.fileno()).st_size
            described, checksum = _checked_header(path, header, size)
            content = np.fromfile(file, np.uint8)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if hashlib.sha256(content.data).digest() != checksum:
        raise ModelError(f"{path} was altered or damaged: its checksum does not match")
    return content[:described].tobytes(), content[described:]


def _checked_header(path: FilePath, header: bytes, size: int) -> tuple[int, bytes]:
    if not header or not MAGIC.startswith(header[: len(MAGIC)]):
        raise ModelError(f"{path} is not a saved strida program")
    if len(header) < HEADER.size:
        raise ModelError(f"{path} is cut short: it has only {size} bytes")
    _, version, described, length, checksum = HEADER.unpack(header)
    if version > VERSION:
        raise ModelError(
            f"{path} has format version {version}, but this strida reads up to {VERSION}; "
            "a newer strida wrote it, so upgrade"
        )
    if size < length:
        raise ModelError(f"{path} is cut short: it has {size} of {length} bytes")
    if size > length or not version or described > length - HEADER.size:
        raise ModelError(f"{path} was altered or damaged: its header does not fit it")
    return described, checksum


def _as_record(op: str, stored: Any) -> Attributes:
    """Pooling's records are stored by name, and the others as a list of their fields."""
    record = ops.get(op).record
    if record is UserOptions:
        return UserOptions(stored)
    attributes: Attributes = record(*stored) if type(stored) is tuple else stored
    if type(attributes) is not record:
        raise ValueError(f"{op} cannot have the attributes {stored}")
    if isinstance(attributes, IntoView):
        inner = _as_record(attributes.view, attributes.view_attributes)
        return attributes._replace(view_attributes=inner)
    return attributes


def _check_limits(spec: Spec) -> None:
    """Symbolic extents are checked when a run gives their values."""
    limits.check_array(Spec(tuple(1 if isinstance(n, Dim) else n for n in spec.shape), spec.dtype))


class _FunctionReader:
    """Every node goes through its shape rule again, so a file cannot state a wrong shape."""

    def __init__(self, constants: list[dict[str, Any]], blobs: Array, extents: list[Any]) -> None:
        self.constants, self.nodes, self.depth, self.extents = [], 0, 0, extents
        for entry in constants:
            stored = Spec(shapes.as_shape(entry["stored"]), dtypes.as_dtype(entry["dtype"]))
            part = (
                blobs[entry["offset"] :][: stored.nbytes].view(stored.dtype).reshape(stored.shape)
            )
            if part.ctypes.data % part.itemsize:
                raise ValueError("a constant is not aligned")
            part = part.view(np.uint8) != 0 if part.dtype == dtypes.BOOL else part  # 0 or 1.
            self.constants.append(constant(np.broadcast_to(part, shapes.as_shape(entry["shape"]))))

    def function(self, fields: dict[str, Any]) -> Function:
        specs = [Spec(self._shape(s), dtypes.as_dtype(dtype)) for s, dtype in fields["inputs"]]
        values, builder = list(map(Value, specs)), Builder()
        self.nodes, self.depth = self.nodes + len(fields["nodes"]), self.depth + 1
        if self.nodes > limits.MOST_NODES:
            raise ModelError(f"it has more than {limits.MOST_NODES} nodes")
        if self.depth > 1 + limits.MOST_NESTING:
            raise ModelError(f"its subgraphs nest over {limits.MOST_NESTING} deep")
        for spec in specs:
            _check_limits(spec)

        def found(numbers: list[int]) -> list[Value]:
            return [values[n] if n >= 0 else self.constants[-1 - n] for n in numbers]

        for op, inputs, attributes, *stated in fields["nodes"]:
            results = builder.add_all(
                op, found(inputs), _as_record(op, self._attribute(attributes))
            )
            if any(UNKNOWN in value.shape for value in results):
                raise ValueError(f"the shape of {op}'s result depends on its data")
            if stated:
                results = self._as_stated(builder, *stated)
            for value in results:
                _check_limits(Spec(shapes.as_shape(value.shape), value.dtype))
            values += results
        self.depth -= 1
        return Function(values[: len(specs)], builder.nodes, found(fields["outputs"]))

    def _shape(self, stored: Any) -> Shape:
        return shapes.as_shape(self._attribute(stored))

    def _as_stated(self, builder: Builder, stated: list[Any]) -> tuple[Value, ...]:
        """The last node's results, with the shapes that later nodes were built on.

        A replay refuses the extents for which these are not what the shape rule gives.
        """
        node = builder.nodes.pop()
        pairs = list(zip(map(self._shape, stated), node.outputs, strict=True))
        if any(len(shape) != len(value.shape) for shape, value in pairs):
            raise ValueError(f"it states the wrong rank for {node.op}'s result")
        results = tuple(Value(Spec(shape, value.dtype)) for shape, value in pairs)
        builder.keep(node._replace(outputs=results))
        return results

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._attribute, value))
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind in RECORDS:
            fields = {FIELD_NAMES.get(name, name): item for name, item in content.items()}
            return RECORDS[kind](**{name: self._attribute(item) for name, item in fields.items()})
        readers: dict[str, Callable[..., object]] = {
            "slice": lambda parts: slice(*self._attribute(parts)),
            "extent": self.extents.__getitem__,
            "dtype": dtypes.as_dtype,
            "function": self.function,
            "float": float,
        }
        return readers[kind](content)
