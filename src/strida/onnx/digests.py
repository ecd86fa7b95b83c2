"""Hashes what a model's programs depend on: its nodes, and the constants that planning reads."""

import hashlib
import io
import pickle
from collections.abc import Hashable
from typing import Any

import numpy as np

from strida.compiler.recipes import is_transparent, place_of
from strida.core.dtypes import Array
from strida.core.spec import stored_part
from strida.onnx.description import OnnxGraph
from strida.onnx.importer import SpecialisedValue
from strida.tensor.tensor import Tensor


def digest_of(value: object) -> tuple[bytes, list[Array]]:
    """Of nodes, graphs, tensors and plain values. It comes with the arrays that it left out.

    Of those it covers the shapes, the types, the strides, and which of them are one array.
    """
    pickler = _Describer(file := io.BytesIO())
    pickler.fast = True  # Or else the bytes would tell which equal strings are one object.
    pickler.dump(value)
    return hashlib.sha256(file.getbuffer()).digest(), pickler.weights


class _Describer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.weights: list[Array] = []
        self._numbers: dict[Hashable, int] = {}

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, type):
            return NotImplemented
        return tuple, (self._described(x),)

    def _described(self, x: Any) -> tuple[object, ...]:
        if isinstance(x, Tensor | np.ndarray):
            return self._array(x if isinstance(x, np.ndarray) else x._array)
        if isinstance(x, OnnxGraph):
            return x.inputs, x.outputs, x.nodes, x.constants
        if isinstance(x, SpecialisedValue):
            return x.key
        if isinstance(x, np.dtype):
            return (x.name,)
        if isinstance(x, tuple):
            return type(x).__name__, *x
        assert type(x).__name__ == "Generator", x  # It is drawn from by a host step.
        return ()

    def _array(self, x: Array) -> tuple[object, ...]:
        layout = x.shape, x.dtype.char, x.strides
        if is_transparent(x):
            return *layout, stored_part(x).tobytes()
        number = self._numbers.setdefault(place_of(x), len(self.weights))
        if number == len(self.weights):
            self.weights.append(x)
        return *layout, number
