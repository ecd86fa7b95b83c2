"""Arrays that can never change, such as a model's weights. Graphs use them without a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from strida.compiler.ir import Value, constant
from strida.core.dtypes import Array

_roots: WeakValueDictionary[int, Array] = WeakValueDictionary()
_constants: WeakValueDictionary[Any, Value] = WeakValueDictionary()


def _root(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def freeze(array: Array) -> Array:
    """Nobody else may hold a writable view of its memory."""
    root = _root(array)
    root.flags.writeable = array.flags.writeable = False
    _roots[id(root)] = root
    return array


@contextmanager
def thawed(array: Array) -> Iterator[Array]:
    """A writable view, for an owner that has not shared the array yet. It may be of a copy."""
    root = _root(array)
    try:
        root.flags.writeable = True
    except ValueError:  # It lies in a bytes object.
        array = root = array.copy()
    view = array.view()
    view.flags.writeable = True
    yield view
    freeze(view)


def is_frozen(array: Array) -> bool:
    return not array.flags.writeable and id(_root(array)) in _roots


def frozen_constant(array: Array, key: Any) -> Value | None:
    """The one constant for this view of a frozen array. `key` says where it lies."""
    if not is_frozen(array):
        return None
    return _constants.get(key) or _constants.setdefault(key, constant(array.view()))
