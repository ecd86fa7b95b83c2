"""Keys for static values, which differ wherever a traced function could tell two values apart.

Python's own equality will not do: 2 equals 2.0, 0.0 equals -0.0, and an object stays equal to
itself when its attributes change.
"""

import dataclasses
import functools
import numbers
import pickle
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, MappingView
from contextlib import contextmanager
from enum import Enum
from random import SystemRandom
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ReferenceType

import numpy as np

from strida.core.errors import TracingError
from strida.transforms import contents, objects

# Two equal values of one of these types are alike in every way.
EXACT = frozenset({bool, int, str, bytes, type(None)})
# What is done about an array: refuse it, or know it by its contents, or by its identity alone.
REFUSE, FOLLOW, FREEZE = range(3)


def fingerprint(value: object, freezes: bool = False) -> Hashable:
    """An array inside the value is refused unless a function reads it, or `freezes` is set."""
    if type(value) in EXACT:
        return type(value), value
    try:
        return _Walk(value).key(value, FREEZE if freezes else REFUSE)
    except RecursionError:
        raise TracingError(
            f"jit: an argument is a {type(value).__name__} that is nested too deeply to follow; "
            "pass only the parts that the function needs"
        ) from None


@contextmanager
def refusing_draws(arguments: object) -> Iterator[None]:
    """Refuse a trace that draws from a generator in the arguments. Each call would repeat it."""
    walk = _Walk(arguments)
    walk.key(arguments, FREEZE)
    generators = list(filter(objects.is_random_generator, walk.visited()))
    states = list(map(_state_of, generators))
    yield
    if list(map(_state_of, generators)) != states:
        raise TracingError(
            "jit: the function draws from a random generator in its arguments, so every call would "
            "repeat those numbers; draw outside the function and pass the numbers, or pass a seed"
        )


def _state_of(generator: object) -> object:
    """The system's generator has none to compare, so it always counts as drawn from."""
    return object() if isinstance(generator, SystemRandom) else pickle.dumps(generator)


class ExactTuple(tuple[Hashable, ...]):
    """A tuple that is compared by the fingerprint of its items and its attributes."""

    @functools.cached_property
    def _fingerprint(self) -> Hashable:
        return tuple(map(fingerprint, (*self, *vars(self).values())))

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExactTuple) and self._fingerprint == other._fingerprint

    def __ne__(self, other: object) -> bool:
        return not self == other


class _Identity:
    """A key that equals another only if both hold the very same object."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value


class _Walk:
    """Builds the key of one value from all that it holds, at any depth."""

    def __init__(self, root: object) -> None:
        self._root = root
        # An object that is met again is known by its number. It is held, so its id is not reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def key(self, value: Any, mode: int) -> Hashable:
        kind: type = type(value)
        if kind in EXACT:
            return kind, value
        if kind in objects.ATOMS:
            return kind, value.hex() if kind is float else repr(value)
        if kind is tuple or _is_own_record(kind):
            items = value if kind is tuple else objects.attributes(value).values()
            return kind, *[self.key(item, mode) for item in items]
        if isinstance(value, np.generic):
            return value.dtype, value.tobytes()
        if objects.is_array(value):
            return self._array_key(value, mode)
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        if mode == REFUSE and kind is FunctionType:
            mode = FOLLOW
        elif mode == REFUSE and _has_hidden_state(kind):
            raise TracingError(
                f"jit: an argument is or holds a {kind.__name__}, whose state jit cannot follow; "
                "take its values outside the function, and pass them"
            )
        return kind, _own_key(value), *[self.key(part, mode) for part in _parts(value)]

    def _array_key(self, array: object, mode: int) -> Hashable:
        if mode == REFUSE:
            raise TracingError(
                f"jit: an argument is a {type(self._root).__name__} with arrays in it, which jit "
                "cannot follow; keep them in the fields of a dataclass or in a dict, or name the "
                "argument in static_argnames to freeze them"
            )
        if mode == FOLLOW and contents.is_in_memory(array):
            return _Identity(array), contents.checksum_of(contents.elements(array))
        return _Identity(array)

    def visited(self) -> list[object]:
        return [value for _, value in self._visited.values()]


@functools.lru_cache(1024)
def _has_hidden_state(kind: type) -> bool:
    """Whether it is an iterator. A file is one too, but is mostly passed to be written to."""
    return issubclass(kind, Iterator) and not hasattr(kind, "write")


@functools.lru_cache(1024)
def _is_own_record(kind: type) -> bool:
    """Whether it is one of strida's dataclasses, which are frequent and hold no cycles."""
    is_record = dataclasses.is_dataclass(kind) and not _is_known_by_identity(kind)
    return is_record and objects.package_of(kind) == "strida"


def _own_key(value: object) -> Hashable:
    """What tells an object from others with the same parts. None if nothing does."""
    if isinstance(value, numbers.Number):
        return repr(value)
    if isinstance(value, tuple | list | dict | set | frozenset | slice | SimpleNamespace):
        return None
    if dataclasses.is_dataclass(type(value)) and not _is_known_by_identity(type(value)):
        return None
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


def _is_known_by_identity(kind: type) -> bool:
    hash_method: object = kind.__hash__
    return hash_method is object.__hash__


def _parts(value: object) -> Iterable[object]:
    """What a traced function could read from it."""
    package = objects.package_of(value)
    if isinstance(value, type | ModuleType):
        return () if objects.is_library(package) else _variables(value)
    if isinstance(value, Enum):
        return (value.value,)
    if package in objects.PLUMBING:
        return ()
    found = objects.attributes(value)
    if package != "strida" or isinstance(value, tuple):
        return type(value), tuple(found), *found.values(), *_contents(value)
    if not _is_known_by_identity(type(value)):
        return ()  # Its own equality covers it.
    # What strida's objects keep private is caches, or else never changes.
    return [x for name, x in found.items() if not name.startswith("_") or name == "__wrapped__"]


def _variables(namespace: type | ModuleType) -> list[object]:
    """The variables of a class or a module, without its functions, classes and modules."""
    variables = [
        (name, x)
        for name, x in list(vars(namespace).items())
        if not name.startswith(("__", "_abc_"))
        and not (hasattr(type(x), "__get__") or isinstance(x, type | ModuleType))
    ]
    return [*variables, *getattr(namespace, "__bases__", ())]


def _contents(value: object) -> Iterable[object]:
    if isinstance(value, dict | MappingProxyType):
        return value.items()
    if isinstance(value, tuple | list | deque | set | frozenset | MappingView):
        return value  # type: ignore[return-value]
    if isinstance(value, FunctionType):
        return [*objects.closure(value).items(), *_global_variables(value)]
    return (value(),) if isinstance(value, ReferenceType) else ()


def _global_variables(f: FunctionType) -> list[tuple[str, object]]:
    """Those that a user's function reads. Modules and classes are too large to walk each call."""
    found = {} if objects.is_library(objects.package_of(f)) else objects.globals_read(f)
    return [(name, x) for name, x in found.items() if not isinstance(x, type | ModuleType)]
