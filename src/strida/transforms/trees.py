"""Nested lists, tuples and dicts. Everything else is a leaf."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from strida.core.errors import ArgumentError

# None for a leaf, or else (type, a dict's keys or None, the children's structures).
Structure: TypeAlias = Any


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves)


def _collect(tree: Any, leaves: list[Any]) -> Structure:
    if isinstance(tree, (tuple, list)):
        return type(tree), None, tuple([_collect(child, leaves) for child in tree])
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([_collect(child, leaves) for child in tree.values()])
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    if keys is not None:
        return (OrderedDict if kind is OrderedDict else dict)(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves_like(structure: Structure, tree: Any, role: str) -> list[Any]:
    """What `tree` has where `structure` has its leaves. Lists pass for tuples."""
    if structure is None:
        return [tree]
    _, keys, children = structure
    if keys is None and not (isinstance(tree, tuple | list) and len(tree) == len(children)):
        raise ArgumentError(f"{role} must be a list or tuple of {len(children)}, not {_kind(tree)}")
    if keys is not None and not (isinstance(tree, dict) and tree.keys() == set(keys)):
        raise ArgumentError(f"{role} must be a dict with the keys {list(keys)}, not {_kind(tree)}")
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [
        leaf for key, child in pairs for leaf in leaves_like(child, tree[key], f"{role}[{key!r}]")
    ]


def _kind(tree: Any) -> str:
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
