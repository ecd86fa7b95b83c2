"""Copies a function, and the objects that it reaches, with other values in some of their slots."""

import copy
import functools
from collections import defaultdict
from collections.abc import Hashable
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

from strida.core.errors import TracingError
from strida.transforms import objects
from strida.transforms.scope import ATTRIBUTE, CELL, GLOBAL, ITEM, Path, Scope, Slot

T = TypeVar("T")


def substituted(root: T, scope: Scope, values: dict[Path, object]) -> T:
    """A copy of the scope's root, which shares all that does not lead to one of these values."""
    copier = _Copier()
    for path, first in values.items():
        # A changed object is copied, which changes each of its holders in turn.
        waiting = [(scope.owners[path[:-1]], path[-1], first)]
        for owner, slot, value in waiting:
            if not _can_copy(owner):
                raise refusal(path)
            if id(owner) not in copier.changes:
                waiting += [(*holder, owner) for holder in scope.holders[id(owner)]]
            copier.changes[id(owner)][slot] = value
    return cast(T, copier.copy(root))


def refusal(path: Path) -> TracingError:
    name = "".join(f"[{key!r}]" if how == ITEM else f".{key}" for how, key in path).lstrip(".")
    return TracingError(
        f"jit: the captured value {name} has changed since the function was first traced, so a new "
        "trace would disagree with the earlier ones; pass it as an argument, or call jit again"
    )


def _can_copy(owner: object) -> bool:
    is_wrapper = isinstance(owner, property | staticmethod | classmethod | BuiltinMethodType)
    return not (is_wrapper or isinstance(owner, type | ModuleType) or hasattr(owner, "__del__"))


class _Copier:
    """Copies the objects in `changes`, and puts the copies of the given values in their slots."""

    def __init__(self) -> None:
        self.changes: dict[int, dict[Slot, object]] = defaultdict(dict)  # By the object's id.
        self._copies: dict[int, object] = {}

    def copy(self, owner: object) -> object:
        if id(owner) not in self.changes or id(owner) in self._copies:
            return self._copies.get(id(owner), owner)
        changes = self.changes[id(owner)]
        if isinstance(owner, tuple | MethodType | functools.partial):
            return _rebuilt(owner, {key: self.copy(x) for (_, key), x in changes.items()})
        # The copy is registered before it is filled, since its parts may lead back to it.
        duplicate: object = (
            _function_copy(owner, changes) if isinstance(owner, FunctionType) else copy.copy(owner)
        )
        self._copies[id(owner)] = duplicate
        for slot, value in changes.items():
            _put(duplicate, slot, self.copy(value))
        return duplicate


def _rebuilt(owner: object, changes: dict[Hashable, object]) -> object:
    """A copy of an immutable object, which has to be made with its new parts."""
    if isinstance(owner, tuple):
        return tuple.__new__(type(owner), [changes.get(n, x) for n, x in enumerate(owner)])
    parts: dict[Hashable, Any] = objects.attributes(owner) | changes
    if isinstance(owner, MethodType):
        return MethodType(parts["__func__"], parts["__self__"])
    return functools.partial(parts["func"], *parts["args"], **parts["keywords"])


def _function_copy(f: FunctionType, changes: dict[Slot, object]) -> FunctionType:
    """A copy with cells and globals of its own where they are to change."""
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
