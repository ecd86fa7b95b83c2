"""A run of FX nodes that strida compiles into one program."""

import ctypes
import functools
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from strida import compiler
from strida.core import shapes
from strida.core.cache import Cache
from strida.core.dtypes import BOOL, Array
from strida.core.errors import ShapeError
from strida.core.spec import Spec
from strida.core.variants import Variants
from strida.functions.views import permute_dims
from strida.runtime.executable import Executable
from strida.tensor.devices import CPU
from strida.tensor.tensor import as_tensor
from strida.torch.nodes import dense_order, fake_of
from strida.torch.sharing import as_array, as_torch, on_its_threads
from strida.torch.translation import Translation

MOST_VARIANTS = 32
# Models of one class share their graphs, so a frozen segment may meet several sets of weights.
MOST_FROZEN_MODELS = 8
STAMPED_BYTES = 256


class Outline(NamedTuple):
    """What a segment computes. A call passes values for the first three, in this order."""

    symbols: list[str]
    frozen: list[fx.Node]
    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: list[fx.Node]
    # The outputs that need PyTorch's strides. The others lie as suits the kernels.
    exact: Collection[fx.Node]


class Segment:
    """It is compiled when it first runs, since the strides of its inputs are known only then."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._orders = {
            number: dense_order(fake_of(node)) or ()
            for number, node in enumerate(outline.outputs)
            if node in outline.exact
        }
        self._restoring = {
            number: shapes.inverse_order(order)
            for number, order in self._orders.items()
            if list(order) != sorted(order)
        }
        # For each model, the programs of its latest weights only, since they hold packed copies.
        self._by_model: Cache[Any, Cache[Any, Variants[Any]]] = Cache(MOST_FROZEN_MODELS)

    def run(
        self, sizes: Sequence[int], frozen: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        # An empty array for each symbol carries its value.
        arrays = [*(np.empty((size, 0), BOOL) for size in sizes), *map(as_array, inputs)]
        with on_its_threads():
            results = list(self._executable(sizes, frozen, arrays).run(arrays))
        for number, order in self._restoring.items():
            results[number] = results[number].transpose(order)
        return list(map(as_torch, results))

    def _executable(
        self, sizes: Sequence[int], frozen: Sequence[torch.Tensor], arrays: list[Array]
    ) -> Executable:
        def if_fitting(compiled: Any) -> Executable | None:
            with suppress(ShapeError):  # The sizes fail a guard of this trace.
                executable: Executable = compiled.for_inputs(arrays)
                return executable
            return None

        latest = self._by_model.get_or_make(tuple(map(id, frozen)), lambda: Cache(1))
        variants = latest.get_or_make(tuple(map(_stamp, frozen)), lambda: Variants(MOST_VARIANTS))
        return variants.find_or_make(
            if_fitting, functools.partial(self._compiled, sizes, frozen, arrays)
        )

    def _compiled(
        self, sizes: Sequence[int], frozen: Sequence[torch.Tensor], arrays: list[Array]
    ) -> Any:
        outline = self._outline
        with Translation.opened(dict(zip(outline.symbols, sizes, strict=True))) as translation:
            recorder, values = translation.recorder, translation.values
            for extent in translation.extents.values():
                recorder.input(Spec((extent, 0), BOOL))
            for node, weights in zip(outline.frozen, frozen, strict=True):
                values[node] = recorder.lift(as_tensor(as_array(weights)))
            for node in outline.inputs:
                translation.add_input(node)
            for node in outline.nodes:
                translation.add(node)
            results = [values[node] for node in outline.outputs]
            for number in self._restoring:
                results[number] = permute_dims(results[number], self._orders[number])
            function = recorder.function(results)
        compiled = (
            compiler.GenericFunction(function, translation.scope, CPU, row_major=self._orders)
            if translation.scope
            else compiler.CompiledFunction(function, CPU, row_major=self._orders)
        )
        compiled.for_inputs(arrays)  # A ShapeError here is no failed guard, and must be seen.
        return compiled


def _stamp(weights: torch.Tensor) -> tuple[object, ...]:
    """What tells these weights from their earlier values, and from a dead tensor with their id.

    The version misses writes by fused optimisers, by batch norms, through `.data` and to inference
    tensors. Those seldom spare the first elements, so the stamp has them too.
    """
    address, version = weights.data_ptr(), 0 if weights.is_inference() else weights._version
    readable = weights.nbytes if weights.is_contiguous() else weights.itemsize
    first_bytes = ctypes.string_at(address, min(readable, STAMPED_BYTES))
    return weakref.ref(weights), address, version, first_bytes
