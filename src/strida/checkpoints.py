"""Nested dicts, lists and tuples in a safetensors file. docs/training.md describes the format."""

import dataclasses
import json
import os
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.errors import DTypeError, ModelError, blame
from strida.core.files import saving
from strida.functions.creation import asarray
from strida.tensor.tensor import Tensor, as_tensor
from strida.transforms import trees

__all__ = ["load_checkpoint", "save_checkpoint"]

VERSION = "1"
VERSION_KEY, TREE_KEY = "strida.version", "strida.tree"
PLAIN = (bool, int, float, str, type(None))
SEQUENCES = {"list": list, "tuple": tuple}
MOST_LISTED_FAULTS = 5


class _OtherKeys(NamedTuple):
    aliases: dict[Any, Any]  # For a key that the file may have, the keys that it stands for.
    optional: set[Any]  # Keys that are kept if the file has them.


_other_keys: dict[int, _OtherKeys] = {}  # By the id of a live tensor.


def accept_other_keys(
    tensors: Iterable[Tensor], aliases: Mapping[str, Collection[str]], optional: Collection[str]
) -> None:
    """Let a `like` that holds any of these tensors fit a file with such keys in its dicts.

    An ONNX model takes its weights under more names than its `params` has. The note is attached to
    the tensors since the dict is a plain one, which users copy and filter.
    """
    keys = _OtherKeys(dict(aliases), set(optional))
    for tensor in tensors if aliases or optional else ():
        _other_keys[id(tensor)] = keys
        weakref.finalize(tensor, _other_keys.pop, id(tensor), None)


def save_checkpoint(path: str | os.PathLike[str], tree: Any) -> None:
    """Arrays, numbers, strings and None in any nesting. A failure leaves an older file whole."""
    import safetensors.numpy  # Here, to keep it out of the time that `import strida` takes.

    with blame("save_checkpoint"):
        leaves, structure = trees.flatten(tree)
        arrays: dict[str, Array] = {}
        outline = _outline(structure, iter(leaves), (), arrays)
        metadata = {VERSION_KEY: VERSION, TREE_KEY: json.dumps(outline)}
        with saving(path) as file:
            file.write(safetensors.numpy.save(arrays, metadata))


def _outline(structure: Any, leaves: Any, keys: tuple[Any, ...], arrays: dict[str, Array]) -> Any:
    """The tree as JSON values, with the name of each array that this adds to `arrays`."""
    name = "/".join(map(str, keys))
    if structure is None:
        return _leaf(next(leaves), name or "array", arrays)
    kind, own, children = structure
    if odd := [key for key in own or () if type(key) not in PLAIN]:
        raise DTypeError(
            f"keys must be strings or numbers, but {name or 'the dict'} has {odd[0]!r}"
        )
    pairs = zip(own or range(len(children)), children, strict=True)
    items = [[key, _outline(child, leaves, (*keys, key), arrays)] for key, child in pairs]
    if own is not None:
        return {"dict": items}
    return {"list" if issubclass(kind, list) else "tuple": [item for _, item in items]}


def _leaf(leaf: Any, name: str, arrays: dict[str, Array]) -> Any:
    if type(leaf) in PLAIN:
        return leaf
    if not trees.is_array(leaf):
        raise DTypeError(f"{name} is a {type(leaf).__name__}, which a checkpoint cannot hold")
    with blame(name):
        array = np.asarray(as_tensor(leaf), order="C")
    if array.dtype == np.complex128:
        raise DTypeError(f"{name} is complex128, which safetensors cannot hold")
    name = name.encode(errors="backslashreplace").decode()
    while name in arrays or name == "__metadata__":  # As after {"a/b": x, "a": {"b": y}}.
        name += "'"
    arrays[name] = array
    return {"array": name}


def load_checkpoint(path: str | os.PathLike[str], like: Any = None) -> Any:
    """The tree, with tensors for its arrays. Any other safetensors file gives a flat dict.

    With `like`, the file must have that tree's keys, shapes and types, and the result takes its
    containers, order and devices.
    """
    with blame(str(path)):
        tree = _read(Path(path))
        return tree if like is None else _fitted(tree, like)


def _read(path: Path) -> Any:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                dtypes.bfloat16()  # NumPy knows the type only from then on.
            arrays = {name: asarray(file.get_tensor(name)) for name in names}
    except OSError as error:
        raise ModelError(f"it cannot be read: {error}") from None
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:
        raise ModelError(f"it is cut short, damaged, or not a checkpoint ({error})") from None
    if VERSION_KEY not in metadata:
        return arrays
    if metadata[VERSION_KEY] != VERSION:
        raise ModelError(f"it has format {metadata[VERSION_KEY]!r}, so it needs a newer strida")
    try:
        return _rebuilt(json.loads(metadata[TREE_KEY]), arrays)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"its outline is damaged ({error!r})") from None


def _rebuilt(outline: Any, arrays: dict[str, Tensor]) -> Any:
    if type(outline) in PLAIN:
        return outline
    ((kind, content),) = outline.items()
    if kind == "array":
        return arrays[content]
    if kind == "dict":
        return {key: _rebuilt(child, arrays) for key, child in content}
    return SEQUENCES[kind](_rebuilt(child, arrays) for child in content)


def _kind(tree: Any) -> str:
    if trees.is_array(tree):
        return f"{(x := as_tensor(tree)).dtype} {x.shape}"
    return f"a {type(tree).__name__}"


def _children(tree: Any) -> dict[Any, Any]:
    """By key or position. A leaf has none."""
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return tree if isinstance(tree, dict) else {}


def _shaped_like(tree: Any, like: Any, path: str, other: _OtherKeys, faults: list[str]) -> Any:
    """A part of `like` that has no arrays, such as a list of losses, asks for nothing."""
    if not any(map(trees.is_array, trees.flatten(like)[0])):
        return tree
    if trees.is_array(like) or trees.is_array(tree):
        if _kind(tree) != _kind(like):
            faults.append(f"{path} is {_kind(tree)}, but should be {_kind(like)}")
            return like
        return asarray(tree, device=like.device) if isinstance(like, Tensor) else tree
    found, wanted = _children(tree), _children(like)
    if isinstance(like, dict):
        found, wanted = _reconciled(found, wanted, other)
    faults += [f"it lacks {path}[{key!r}]" for key in wanted if key not in found]
    faults += [f"it also has {path}[{key!r}]" for key in found if key not in wanted]
    parts = [
        _shaped_like(found.get(key, part), part, f"{path}[{key!r}]", other, faults)
        for key, part in wanted.items()
    ]
    keys = None if isinstance(like, tuple | list) else tuple(wanted)
    return trees.unflatten((type(like), keys, (None,) * len(parts)), parts)


def _reconciled(
    found: dict[Any, Any], wanted: dict[Any, Any], other: _OtherKeys
) -> tuple[dict[Any, Any], dict[Any, Any]]:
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


def _other_keys_of(like: Any) -> _OtherKeys:
    noted = (_other_keys.get(id(leaf)) for leaf in trees.flatten(like)[0])
    merged = _OtherKeys({}, set())
    for keys in {id(keys): keys for keys in noted if keys}.values():
        merged.aliases.update(keys.aliases)
        merged.optional.update(keys.optional)
    return merged


def _fitted(tree: Any, like: Any) -> Any:
    faults: list[str] = []
    result = _shaped_like(tree, like, "tree", _other_keys_of(like), faults)
    if faults:
        more = len(faults) - MOST_LISTED_FAULTS
        listed = "; ".join(faults[:MOST_LISTED_FAULTS]) + (f"; and {more} more" if more > 0 else "")
        raise ModelError(f"the checkpoint does not fit: {listed}")
    return result
