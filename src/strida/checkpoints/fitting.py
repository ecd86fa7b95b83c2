"""Checks a loaded tree against the `like` of `load_checkpoint`, and gives it that structure."""

import dataclasses
from collections.abc import Hashable

from strida.core import dtypes, weight_names
from strida.core.errors import ModelError
from strida.functions.creation import asarray
from strida.tensor.tensor import Tensor, as_tensor
from strida.transforms import trees

MOST_LISTED_FAULTS = 5
Children = dict[Hashable, object]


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
    tree: object, like: object, path: str, scalars: set[Hashable], faults: list[str]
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
    if _is_named_arrays(tree) and _is_named_arrays(like):
        found = _with_copies(found, wanted)
        wanted = _wanted_weights(found, wanted, scalars)
    faults += [f"it lacks {path}[{key!r}]" for key in wanted if key not in found]
    faults += [f"it also has {path}[{key!r}]" for key in found if key not in wanted]
    parts = [
        _fit_subtree(found.get(key, part), part, f"{path}[{key!r}]", scalars, faults)
        for key, part in wanted.items()
    ]
    keys = None if isinstance(like, tuple | list) else tuple(wanted)
    return trees.unflatten((type(like), keys, (None,) * len(parts)), parts)


def _is_named_arrays(tree: object) -> bool:
    """Whether it has the form of an ONNX model's `params`, or of an optimiser's state for them."""
    return isinstance(tree, dict) and all(
        isinstance(key, str) and trees.is_array(x) for key, x in tree.items()
    )


def _with_copies(found: Children, wanted: Children) -> Children:
    """Split each stored weight of which a copy is wanted. Unwanted copies get its value too."""
    split = dict(found)
    for key in wanted:
        if key not in split and (source := weight_names.source_of(str(key))) in split:
            weight = as_tensor(split.pop(source))
            split |= {name: weight.copy() for name in weight_names.all_copies(str(key))}
    return split


def _wanted_weights(found: Children, wanted: Children, scalars: set[Hashable]) -> Children:
    """What a dict of weights is loaded as. A run goes on training what it trained.

    That may be more than `like` names, and the further values are kept, since they still have to
    take effect. It may also be without the scalars, which then stay as the model has them.
    """
    shared = {key: part for key, part in wanted.items() if key in found}
    if not shared or not scalars.issuperset(wanted.keys() - shared.keys()):
        return wanted  # It is for another model, so every difference is reported.
    device = next((x.device for x in shared.values() if isinstance(x, Tensor)), None)
    return shared | {
        key: asarray(x, device=device) for key, x in found.items() if key not in shared
    }


def _scalar_weights(like: object) -> set[Hashable]:
    """The keys of the floats without axes in all dicts of weights."""
    children = _children(like)
    if not _is_named_arrays(like):
        return set().union(*map(_scalar_weights, children.values()))
    weights = {key: as_tensor(x) for key, x in children.items()}
    return {key for key, w in weights.items() if not w.ndim and dtypes.is_float(w.dtype)}


def fit_to(tree: object, like: object) -> object:
    """The tree in the containers and on the devices of `like`, or an error with what differs."""
    faults: list[str] = []
    result = _fit_subtree(tree, like, "tree", _scalar_weights(like), faults)
    if faults:
        more = len(faults) - MOST_LISTED_FAULTS
        listed = "; ".join(faults[:MOST_LISTED_FAULTS]) + (f"; and {more} more" if more > 0 else "")
        raise ModelError(f"the checkpoint does not fit: {listed}")
    return result
