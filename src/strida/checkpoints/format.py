"""Nested dicts, lists and tuples in a safetensors file. docs/training.md describes the format."""

import json
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np

from strida.checkpoints.fitting import fit_to
from strida.checkpoints.reading import METADATA_KEY, read_safetensors
from strida.core.dtypes import Array
from strida.core.errors import DTypeError, ModelError, blame
from strida.core.files import saving
from strida.functions.creation import asarray
from strida.tensor.tensor import Tensor, as_tensor
from strida.transforms import trees

T = TypeVar("T")

VERSION = "1"
VERSION_KEY, TREE_KEY = "strida.version", "strida.tree"
PLAIN = (bool, int, float, str, type(None))
SEQUENCES = {"list": list, "tuple": tuple}


def save_checkpoint(path: str | os.PathLike[str], tree: object) -> None:
    """Save arrays, numbers, strings and None in any nesting. A failure leaves an old file whole."""
    import safetensors.numpy  # Here, to keep it out of the time that `import strida` takes.

    with blame("save_checkpoint"):
        leaves, structure = trees.flatten(tree)
        arrays: dict[str, Array] = {}
        outline = _outline(structure, iter(leaves), (), arrays)
        metadata = {VERSION_KEY: VERSION, TREE_KEY: json.dumps(outline)}
        with saving(path) as file:
            file.write(safetensors.numpy.save(arrays, metadata))


def _outline(
    structure: trees.Structure,
    leaves: Iterator[object],
    keys: tuple[Hashable, ...],
    arrays: dict[str, Array],
) -> object:
    """The tree as JSON values, with the name of each array that this adds to `arrays`."""
    name = "/".join(map(str, keys))
    if structure is None:
        return _leaf(next(leaves), name or "array", arrays)
    kind, child_keys, children = structure
    if odd := [key for key in child_keys or () if type(key) not in PLAIN]:
        raise DTypeError(
            f"keys must be strings or numbers, but {name or 'the dict'} has {odd[0]!r}"
        )
    pairs = zip(child_keys or range(len(children)), children, strict=True)
    items = [[key, _outline(child, leaves, (*keys, key), arrays)] for key, child in pairs]
    if child_keys is not None:
        return {"dict": items}
    return {"list" if issubclass(kind, list) else "tuple": [item for _, item in items]}


def _leaf(leaf: object, name: str, arrays: dict[str, Array]) -> object:
    if type(leaf) in PLAIN:
        return leaf
    if not trees.is_array(leaf):
        raise DTypeError(f"{name} is a {type(leaf).__name__}, which a checkpoint cannot hold")
    with blame(name):
        array = np.asarray(as_tensor(leaf), order="C")
    if array.dtype == np.complex128:
        raise DTypeError(f"{name} is complex128, which safetensors cannot hold")
    name = name.encode(errors="backslashreplace").decode()
    while name in arrays or name == METADATA_KEY:  # As after {"a/b": x, "a": {"b": y}}.
        name += "'"
    arrays[name] = array
    return {"array": name}


@overload
def load_checkpoint(path: str | os.PathLike[str], like: None = None) -> Any: ...
@overload
def load_checkpoint(path: str | os.PathLike[str], like: T) -> T: ...
def load_checkpoint(path: str | os.PathLike[str], like: object = None) -> object:
    """The tree, with tensors for its arrays. Any other safetensors file gives a flat dict.

    With `like`, the file must have that tree's keys, shapes and types, and the result takes its
    containers, order and devices. A dict of weights keeps any further ones that the file has.
    """
    with blame(str(path)):
        tree = _read(Path(path))
        return tree if like is None else fit_to(tree, like)


def _read(path: Path) -> object:
    stored, metadata = read_safetensors(path)
    arrays = {name: asarray(array) for name, array in stored.items()}
    if VERSION_KEY not in metadata:
        return arrays
    if metadata[VERSION_KEY] != VERSION:
        raise ModelError(f"it has format {metadata[VERSION_KEY]!r}, so it needs a newer strida")
    try:
        return _rebuild(json.loads(metadata[TREE_KEY]), arrays)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"its outline is damaged ({error!r})") from None


def _rebuild(outline: Any, arrays: dict[str, Tensor]) -> object:
    if type(outline) in PLAIN:
        return outline
    ((kind, content),) = outline.items()
    if kind == "array":
        return arrays[content]
    if kind == "dict":
        return {key: _rebuild(child, arrays) for key, child in content}
    return SEQUENCES[kind](_rebuild(child, arrays) for child in content)
