"""Nested lists, tuples, dicts, and dataclasses that hold arrays. Everything else is a leaf."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from strida.core.errors import ArgumentError
from strida.tensor.tensor import Tensor
from strida.transforms import objects
from strida.transforms.fingerprints import ExactTuple
from strida.transforms.objects import is_array as is_array

# None for a leaf, or else (type, the keys or None, the children's structures).
Structure: TypeAlias = "tuple[type, tuple[Hashable, ...] | None, tuple[Structure, ...]] | None"

_USUAL_LEAVES = objects.ATOMS | {Tensor, np.ndarray}
_STRINGS = frozenset({str})


class _Fields(ExactTuple):
    """The names of a dataclass's fields, with its other attributes, which are static."""

    extras: object  # An instance that has only those.


def flatten(tree: object) -> tuple[list[Any], Structure]:
    leaves: list[object] = []
    return leaves, _collect(tree, leaves)


def _collect(tree: object, leaves: list[object]) -> Structure:
    children: Iterable[object]
    if isinstance(tree, (tuple, list)):
        keys, children = None, tree
    elif isinstance(tree, dict):
        keys = tuple(tree) if _STRINGS.issuperset(map(type, tree)) else ExactTuple(tree)
        children = tree.values()
    elif hasattr(tree, "__dataclass_fields__") and (fields := _fields_with_arrays(tree)):
        keys, children = _field_names(tree, fields), fields.values()
    else:
        leaves.append(tree)
        return None
    structures: list[Structure] = []
    for child in children:
        if type(child) in _USUAL_LEAVES:  # This saves a call for nearly every leaf.
            leaves.append(child)
            structures.append(None)
        else:
            structures.append(_collect(child, leaves))
    return type(tree), keys, tuple(structures)


def _field_names(instance: object, fields: dict[str, object]) -> tuple[Hashable, ...]:
    extras = {
        name: value
        for name, value in objects.attributes(instance).items()
        if name not in fields
        and not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }
    if not extras:
        return tuple(fields)
    keys = _Fields(fields)
    keys.extras = _filled(type(instance), extras.items())
    return keys


def _filled(kind: type, attributes: Iterable[tuple[Hashable, object]]) -> object:
    instance: object = object.__new__(kind)
    for name, value in attributes:
        object.__setattr__(instance, str(name), value)
    return instance


def _fields(instance: Any) -> dict[str, object]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _fields_with_arrays(instance: object) -> dict[str, object] | None:
    """A dataclass of options alone, such as a PoolConfig, stays whole."""
    fields = {} if isinstance(instance, type) else _fields(instance)
    return fields if any(map(is_array, flatten(fields)[0])) else None


def hides_arrays(leaf: object) -> bool:
    """Whether it is some other object, with arrays among its attributes."""
    if is_array(leaf) or isinstance(leaf, type | ModuleType):
        return False
    return any(map(is_array, flatten(getattr(leaf, "__dict__", None))[0]))


def unflatten(structure: Structure, leaves: Iterable[object]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[object]) -> object:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    if keys is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if hasattr(kind, "__dataclass_fields__"):
        extras = objects.attributes(keys.extras) if type(keys) is _Fields else {}
        return _filled(kind, [*zip(keys, items, strict=True), *extras.items()])
    return (OrderedDict if kind is OrderedDict else dict)(zip(keys, items, strict=True))


def leaves_like(structure: Structure, tree: Any, role: str) -> list[Any]:
    """What `tree` has where `structure` has its leaves. Lists pass for tuples, and None for all."""
    if structure is None:
        if isinstance(tree, tuple | list | dict) and any(map(is_array, flatten(tree)[0])):
            raise ArgumentError(f"{role} must be one array, not a {type(tree).__name__}")
        return [tree]
    kind, keys, children = structure
    if tree is None:
        return [None] * len(paths(structure, role))
    tree = _fields(tree) if type(tree) is kind and dataclasses.is_dataclass(kind) else tree
    if keys is None and not (isinstance(tree, tuple | list) and len(tree) == len(children)):
        raise ArgumentError(f"{role} must be a list or tuple of {len(children)}, not {_kind(tree)}")
    if keys is not None and not (isinstance(tree, dict) and tree.keys() == set(keys)):
        raise ArgumentError(f"{role} must be a dict with the keys {list(keys)}, not {_kind(tree)}")
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [
        leaf for key, child in pairs for leaf in leaves_like(child, tree[key], f"{role}[{key!r}]")
    ]


def _kind(tree: object) -> str:
    if isinstance(tree, dict):
        return f"one with {list(tree)}"
    return f"one of {len(tree)}" if isinstance(tree, tuple | list) else f"a {type(tree).__name__}"


def paths(structure: Structure, root: str) -> list[str]:
    """A name for each leaf, such as `params['w'][0]`."""
    if structure is None:
        return [root]
    _, keys, children = structure
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [path for key, child in pairs for path in paths(child, f"{root}[{key!r}]")]
