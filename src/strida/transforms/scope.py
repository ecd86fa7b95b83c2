"""Finds the arrays that a function captures, and copies the function with some of them replaced."""

import copy
import functools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from strida.core.errors import TracingError
from strida.transforms import objects

# How an object holds another: (ATTRIBUTE, name), (ITEM, key), (CELL, name) or (GLOBAL, name).
Slot: TypeAlias = tuple[int, Hashable]
Path: TypeAlias = tuple[Slot, ...]
ATTRIBUTE, ITEM, CELL, GLOBAL = range(4)

# Code with one of these names may read attributes that it does not name.
REFLECTION = frozenset(["__dict__", "asdict", "astuple", "attrgetter", "getattr", "vars"])
# The attributes through which a call or a look-up goes on without naming them.
IMPLICIT = frozenset([
    "__defaults__", "__func__", "__kwdefaults__", "__self__", "__wrapped__", "args", "fget", "func",
    "keywords",
])  # fmt: skip


class Scope:
    """The arrays that `root` reaches, which is the function f or else holds arguments for it.

    The search enters closures and containers, and the globals and attributes that the code met so
    far names. It reads no library's code, unless f is part of that library.
    """

    def __init__(self, root: Any, f: Any) -> None:
        self._home = objects.package_of(getattr(f, "__func__", f))
        self._names: set[str] = set(IMPLICIT) if root is f else Scope(f, f)._names
        self._root, known = root, -1
        while known < len(self._names):  # Code that is found late may name earlier attributes.
            known = len(self._names)
            self._search()

    def _search(self) -> None:
        self.arrays: dict[Path, Any] = {}
        self._owners: dict[Path, Any] = {(): self._root}
        # By an object's id, every slot that holds it.
        self._holders: dict[int, list[tuple[Any, Slot]]] = defaultdict(list, {id(self._root): []})
        waiting: list[Path] = [()]
        for path in waiting:
            for slot, value in self._slots(owner := self._owners[path]):
                if type(value) in objects.ATOMS:
                    continue
                if objects.is_array(value):
                    self.arrays[*path, slot] = value
                    continue
                if id(value) not in self._holders:
                    waiting.append((*path, slot))
                    self._owners[waiting[-1]] = value
                self._holders[id(value)].append((owner, slot))

    def _slots(self, owner: Any) -> Iterator[tuple[Slot, Any]]:
        package = objects.package_of(owner)
        is_foreign = package == "strida" or (package != self._home and objects.is_library(package))
        if package in objects.PLUMBING or (is_foreign and isinstance(owner, type | ModuleType)):
            return
        if isinstance(owner, FunctionType):
            yield from (((CELL, name), x) for name, x in objects.closure(owner).items())
            self._names.update(names := () if is_foreign else _names_in(owner.__code__))
            yield from (((GLOBAL, name), owner.__globals__.get(name)) for name in names)
        elif isinstance(owner, dict | list | tuple | deque):
            items = list(owner.items() if isinstance(owner, dict) else enumerate(owner))
            yield from (((ITEM, key), x) for key, x in items if type(x) not in objects.ATOMS)
        is_reflective = package != "strida" and not self._names.isdisjoint(REFLECTION)
        reads_all = is_reflective or package == "collections"
        for name, x in objects.attributes(owner).items():
            is_special = str(name).startswith("__")
            is_operator = is_special and type(x) is FunctionType and "init" not in name
            if name in self._names or is_operator or (reads_all and not is_special):
                yield (ATTRIBUTE, name), x
        if not is_foreign:
            name = "__bases__" if isinstance(owner, type) else "__class__"
            yield (ATTRIBUTE, name), getattr(owner, name)

    def with_replaced(self, arrays: dict[Path, object]) -> Any:
        """A copy of the root, which shares all that does not lead to one of these arrays."""
        copier = _Copier()
        for path, array in arrays.items():
            waiting = [(self._owners[path[:-1]], path[-1], array)]
            for owner, slot, value in waiting:
                if not _can_copy(owner):
                    raise refusal(path)
                if id(owner) not in copier.changes:
                    waiting += [(*holder, owner) for holder in self._holders[id(owner)]]
                copier.changes[id(owner)][slot] = value
        return copier.copy(self._root)


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that it names, or that a function inside it does."""
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _can_copy(owner: object) -> bool:
    is_wrapper = isinstance(owner, property | staticmethod | classmethod | BuiltinMethodType)
    return not (is_wrapper or isinstance(owner, type | ModuleType) or hasattr(owner, "__del__"))


class _Copier:
    """Copies the objects in `changes`, and puts the copies of the given values in their slots."""

    def __init__(self) -> None:
        self.changes: dict[int, dict[Slot, Any]] = defaultdict(dict)  # By the object's id.
        self._copies: dict[int, Any] = {}

    def copy(self, owner: Any) -> Any:
        if id(owner) not in self.changes or id(owner) in self._copies:
            return self._copies.get(id(owner), owner)
        changes = self.changes[id(owner)]
        if isinstance(owner, tuple | MethodType | functools.partial):
            return _rebuilt(owner, {key: self.copy(x) for (_, key), x in changes.items()})
        # The copy is noted before it is filled, since its parts may lead back to it.
        is_function = isinstance(owner, FunctionType)
        duplicate = _function_copy(owner, changes) if is_function else copy.copy(owner)
        self._copies[id(owner)] = duplicate
        for slot, value in changes.items():
            _put(duplicate, slot, self.copy(value))
        return duplicate


def _rebuilt(owner: Any, changes: dict[Any, Any]) -> object:
    if isinstance(owner, tuple):
        return tuple.__new__(type(owner), [changes.get(n, x) for n, x in enumerate(owner)])
    parts = objects.attributes(owner) | changes
    if isinstance(owner, MethodType):
        return MethodType(parts["__func__"], parts["__self__"])
    return functools.partial(parts["func"], *parts["args"], **parts["keywords"])


def _function_copy(f: FunctionType, changes: dict[Slot, Any]) -> FunctionType:
    """It has cells and globals of its own where they are to change."""
    pairs = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
    cells = tuple(CellType() if (CELL, name) in changes else cell for name, cell in pairs)
    table = dict(f.__globals__) if any(how == GLOBAL for how, _ in changes) else f.__globals__
    duplicate = FunctionType(f.__code__, table, f.__name__, f.__defaults__, cells)
    duplicate.__kwdefaults__, duplicate.__dict__ = f.__kwdefaults__, dict(vars(f))
    return duplicate


def _put(owner: Any, slot: Slot, value: object) -> None:
    how, key = slot
    if how == ATTRIBUTE:
        object.__setattr__(owner, str(key), value)
    elif how == CELL:
        owner.__closure__[owner.__code__.co_freevars.index(key)].cell_contents = value
    else:
        (owner if how == ITEM else owner.__globals__)[key] = value


def refusal(path: Path) -> TracingError:
    name = "".join(f"[{key!r}]" if how == ITEM else f".{key}" for how, key in path).lstrip(".")
    return TracingError(
        f"jit: the captured array {name} has changed since the function was first traced, so a new "
        "plan would disagree with the earlier ones; pass it as an argument, or call jit again"
    )
