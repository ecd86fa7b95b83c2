"""Finds the values that a function captures, and the paths by which it reaches them."""

import copy
import functools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import TypeAlias

import numpy as np

from strida.transforms import objects

# How an object holds another: (ATTRIBUTE, name), (ITEM, key), (CELL, name) or (GLOBAL, name).
Slot: TypeAlias = tuple[int, Hashable]
Path: TypeAlias = tuple[Slot, ...]
ATTRIBUTE, ITEM, CELL, GLOBAL = range(4)
LONG_TABLE = 100  # Past this many scalars, a container is copied and compared as a whole.

# Code with one of these names may read attributes that it does not name.
REFLECTION = frozenset(["__dict__", "asdict", "astuple", "attrgetter", "getattr", "vars"])
# The attributes through which a call or a look-up goes on without naming them.
IMPLICIT = frozenset([
    "__defaults__", "__func__", "__kwdefaults__", "__self__", "__wrapped__", "args", "fget", "func",
    "keywords",
])  # fmt: skip


class Scope:
    """The arrays and scalars that `root` reaches, which is f or else holds arguments for it.

    The search enters closures and containers, and the globals and attributes that the code met so
    far names. It reads no library's code, unless f is part of that library.
    """

    arrays: dict[Path, object]
    scalars: dict[Path, object]  # Numbers, NumPy's included, strings, and long tables of them.
    owners: dict[Path, object]  # Every other object, by the first path that led to it.
    holders: dict[int, list[tuple[object, Slot]]]  # By an object's id, each slot that holds it.

    def __init__(self, root: object, f: object) -> None:
        self._own_package = objects.package_of(getattr(f, "__func__", f))
        self._names: set[str] = set(IMPLICIT) if root is f else Scope(f, f)._names
        searched_names = 0
        while searched_names < len(self._names):  # Code found late may name earlier attributes.
            searched_names = len(self._names)
            self._search(root)

    def _search(self, root: object) -> None:
        """Breadth first."""
        self.arrays, self.scalars, self.owners = {}, {}, {(): root}
        self.holders = defaultdict(list, {id(root): []})
        waiting: list[Path] = [()]
        for path in waiting:
            for slot, value in self._slots(owner := self.owners[path]):
                if value is None:
                    continue
                if type(value) in objects.ATOMS or isinstance(value, np.generic):
                    self.scalars[*path, slot] = value
                    continue
                if _is_long_table(value):
                    self.scalars[*path, slot] = copy.copy(value)
                    continue
                if objects.is_array(value):
                    self.arrays[*path, slot] = value
                    continue
                if id(value) not in self.holders:
                    waiting.append((*path, slot))
                    self.owners[waiting[-1]] = value
                self.holders[id(value)].append((owner, slot))

    def _slots(self, owner: object) -> Iterator[tuple[Slot, object]]:
        """What the traced code may read from an object."""
        package = objects.package_of(owner)
        is_foreign = package == "strida" or (
            package != self._own_package and objects.is_library(package)
        )
        if package in objects.PLUMBING or (is_foreign and isinstance(owner, type | ModuleType)):
            return
        if isinstance(owner, FunctionType):
            yield from (((CELL, name), x) for name, x in objects.closure(owner).items())
            if not is_foreign:
                self._names.update(_names_in(owner.__code__))
                yield from (((GLOBAL, name), x) for name, x in objects.globals_read(owner).items())
        elif isinstance(owner, dict | list | tuple | deque):
            items = list(owner.items() if isinstance(owner, dict) else enumerate(owner))
            yield from (((ITEM, key), x) for key, x in items)
        yield from self._attributes(owner, package)
        if not is_foreign:
            name = "__bases__" if isinstance(owner, type) else "__class__"
            yield (ATTRIBUTE, name), getattr(owner, name)

    def _attributes(self, owner: object, package: str) -> Iterator[tuple[Slot, object]]:
        """Those that the code names, and the special methods that Python's operators call."""
        is_reflective = package != "strida" and not self._names.isdisjoint(REFLECTION)
        reads_all = is_reflective or package == "collections"
        for name, x in objects.attributes(owner).items():
            is_special = str(name).startswith("__")
            is_operator = is_special and type(x) is FunctionType and "init" not in name
            if name in self._names or is_operator or (reads_all and not is_special):
                yield (ATTRIBUTE, name), x


def _is_long_table(value: object) -> bool:
    """Such as a vocabulary. A path to each item would cost more than the trace."""
    if not isinstance(value, dict | list | tuple) or len(value) <= LONG_TABLE:
        return False
    items = value.values() if isinstance(value, dict) else value
    return type(value) in (dict, list, tuple) and objects.ATOMS.issuperset(map(type, items))


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that it names, or that a function inside it does."""
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))
