"""Checks a loaded tree against the `like` of `load_checkpoint`, and gives it that structure."""

import dataclasses
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

from strida.core.errors import ModelError
from strida.functions.creation import asarray
from strida.tensor.tensor import Tensor, as_tensor
from strida.transforms import trees

MOST_LISTED_FAULTS = 5
Children = dict[Hashable, object]


class _OtherKeys(NamedTuple):
    # For a key that the file may have, the keys that it stands for.
    aliases: dict[Hashable, Collection[str]]
    optional: set[Hashable]  # Keys that are kept if the file has them.


_other_keys: dict[int, _OtherKeys] = {}  # By the id of a live tensor.


def accept_other_keys(
    tensors: Iterable[Tensor], aliases: Mapping[str, Collection[str]], optional: Collection[str]
) -> None:
    """Let a `like` that holds any of these tensors fit a file with such keys in its dicts.

    An ONNX model takes its weights under more names than its `params` has. They are recorded
    by tensor, since the dict is a plain one, which users copy and filter.
    """
    keys = _OtherKeys(dict(aliases.items()), set(optional))
    for tensor in tensors if aliases or optional else ():
        _other_keys[id(tensor)] = keys
        weakref.finalize(tensor, _other_keys.pop, id(tensor), None)


def _describe(tree: object) -> str:
    if trees.is_array(tree):
        return f"{(x := as_tensor(tree)).dtype} {x.shape}"
    return f"a {type(tree).__name__}"


def _children(tree: object) -> Children:
    """The children by key or position. A leaf has none."""
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return tree if isinstance(tree, dict) else {}


def _fit_subtree(
    tree: object, like: object, path: str, other: _OtherKeys, faults: list[str]
) -> object:
    """One subtree of `fit_to`. Where `like` has no arrays, as in a list of losses, all fits."""
    if not any(map(trees.is_array, trees.flatten(like)[0])):
        return tree
    if trees.is_array(like) or trees.is_array(tree):
        if _describe(tree) != _describe(like):
            faults.append(f"{path} is {_describe(tree)}, but should be {_describe(like)}")
            return like
        return asarray(tree, device=like.device) if isinstance(like, Tensor) else tree
    found, wanted = _children(tree), _children(like)
    if isinstance(like, dict):
        found, wanted = _resolve_aliases(found, wanted, other)
    faults += [f"it lacks {path}[{key!r}]" for key in wanted if key not in found]
    faults += [f"it also has {path}[{key!r}]" for key in found if key not in wanted]
    parts = [
        _fit_subtree(found.get(key, part), part, f"{path}[{key!r}]", other, faults)
        for key, part in wanted.items()
    ]
    keys = None if isinstance(like, tuple | list) else tuple(wanted)
    return trees.unflatten((type(like), keys, (None,) * len(parts)), parts)


def _resolve_aliases(
    found: Children, wanted: Children, other: _OtherKeys
) -> tuple[Children, Children]:
    """What the file has with its aliases resolved, and what is wanted with what may be added."""
    aliases = [key for key in found if key in other.aliases and key not in wanted]
    resolved = {name: found[key] for key in aliases for name in other.aliases[key]}
    found = {key: part for key, part in found.items() if key not in aliases} | resolved
    kept = {
        key: part
        for key, part in found.items()
        if key not in wanted and (key in other.optional or key in resolved)
    }
    return found, wanted | kept


def _other_keys_of(like: object) -> _OtherKeys:
    recorded = (_other_keys.get(id(leaf)) for leaf in trees.flatten(like)[0])
    merged = _OtherKeys({}, set())
    for keys in {id(keys): keys for keys in recorded if keys}.values():
        merged.aliases.update(keys.aliases)
        merged.optional.update(keys.optional)
    return merged


def fit_to(tree: object, like: object) -> object:
    """The tree in the containers and on the devices of `like`, or an error with what differs."""
    faults: list[str] = []
    result = _fit_subtree(tree, like, "tree", _other_keys_of(like), faults)
    if faults:
        more = len(faults) - MOST_LISTED_FAULTS
        listed = "; ".join(faults[:MOST_LISTED_FAULTS]) + (f"; and {more} more" if more > 0 else "")
        raise ModelError(f"the checkpoint does not fit: {listed}")
    return result
