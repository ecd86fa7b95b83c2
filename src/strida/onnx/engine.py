"""Carries out a session's runs, by a direct call where one is known."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from strida.core.device import Device
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError
from strida.core.spec import Strided
from strida.onnx import cache_buffers
from strida.onnx.description import Description
from strida.onnx.direct import Destinations, DirectCalls, Observer
from strida.onnx.feeds import checked_feeds
from strida.onnx.model import Model
from strida.onnx.ort_value import Content, OrtValue, unwrapped
from strida.onnx.packing import BY_DECLARATION
from strida.onnx.panels import with_packed_matrices
from strida.onnx.runner import RunHooks
from strida.onnx.strips import with_packed_blocks
from strida.tensor.devices import CPU
from strida.tensor.symbolic import is_tracing
from strida.tensor.tensor import Tensor, is_plain
from strida.transforms import trees


class Engine:
    """Threads may share it."""

    def __init__(self, description: Description, device: Device, tune: bool) -> None:
        self.model, self.graph, self.device = Model(description, tune), description.graph, device
        self.hooks: RunHooks | None = None  # While there are any, every run goes through them.
        self._direct = DirectCalls(self.graph)
        self._inputs = dict.fromkeys(x.name for x in self.graph.inputs)
        self._outputs = {y.name: BY_DECLARATION.get(y.type) for y in self.graph.outputs}
        self._has_four_bit_outputs = any(self._outputs.values())

    @classmethod
    def with_packed_weights(cls, description: Description, device: Device, tune: bool) -> "Engine":
        if device is CPU and not description.missing:
            graph = with_packed_blocks(with_packed_matrices(description.graph))
            description = description._replace(graph=graph)
        return cls(description, device, tune)

    @functools.cached_property
    def cache_buffers(self) -> dict[str, str]:
        return cache_buffers.buffers_of(self.graph)

    @functools.cached_property
    def _cropping(self) -> "Engine":
        graph = cache_buffers.with_cropped_caches(self.graph)
        return Engine(self.model._description._replace(graph=graph), self.device, self.model._tune)

    def with_cropped_caches(self) -> "Engine":
        """With the same weights, on the device that the session has now."""
        self._cropping.device = self.device
        return self._cropping

    def check_input_name(self, name: str) -> None:
        if name not in self._inputs:
            raise ArgumentError(f"there is no input {name!r}. The inputs are {list(self._inputs)}")

    def check_output_names(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self._outputs]:
            known = list(self._outputs)
            raise ArgumentError(f"there are no outputs {unknown}. The outputs are {known}")

    def run(
        self, names: Sequence[str] | None, feeds: Any, devices: Sequence[Device] | None = None
    ) -> list[Any]:
        """New, dense results: NumPy arrays, or tensors where `devices` has a GPU for one."""
        kind = self._kind_of(names, feeds)
        if kind and (arrays := self._direct.run(kind, feeds)) is not None:
            return arrays
        if isinstance(feeds, Mapping) and any(isinstance(x, OrtValue) for x in feeds.values()):
            return self.run(names, {name: unwrapped(x) for name, x in feeds.items()}, devices)
        self.check_output_names(names or ())
        values, observer = checked_feeds(self.graph, feeds), Observer()
        results = self.model._run(values, names, self.device, self.hooks or observer)
        if (
            kind
            and not self._has_four_bit_outputs
            and (call := observer.direct_call(feeds, results))
        ):
            self._direct.remember(kind, call)
        own = _made_own(results, devices or [CPU] * len(results), values)
        return self._narrowed(names, own) if self._has_four_bit_outputs else own

    def run_into(
        self,
        names: Sequence[str],
        feeds: dict[str, Content],
        devices: Sequence[Device],
        destinations: Destinations,
    ) -> tuple[list[Any], Collection[int]]:
        """The results, and the positions of those that were written into their destinations."""
        kind = self._kind_of(names, feeds)
        found = self._direct.run_into(kind, feeds, destinations) if kind else None
        return found or (self.run(names, feeds, devices), ())

    def _kind_of(self, names: Sequence[str] | None, feeds: Any) -> Hashable:
        """None if the run cannot be a direct call."""
        may_be_direct = self.device is CPU and self.hooks is None and not is_tracing()
        return self._direct.kind_of(names, feeds) if may_be_direct else None

    def _narrowed(self, names: Sequence[str] | None, results: list[Any]) -> list[Any]:
        """A program gives 4-bit outputs as 8-bit ones."""
        kinds = [self._outputs[name] for name in names or [y.name for y in self.graph.outputs]]
        return [y.astype(t.numpy_dtype) if t else y for y, t in zip(results, kinds, strict=True)]


def _made_own(results: Sequence[object], devices: Sequence[Device], fed: object) -> list[Any]:
    """Results that share no memory with the feeds, the weights or each other."""
    tensors = [x for x in trees.flatten(fed)[0] if isinstance(x, Tensor)]
    taken = [x._array for x in tensors if is_plain(x)]
    storages = {id(x._view.storage) for x in tensors if x._view is not None}

    def own(y: Any, device: Device) -> object:
        if not isinstance(y, Tensor):
            return None if y is None else [own(item, device) for item in y]
        return _as_numpy(y, taken) if device is CPU else _as_own_tensor(y, device, storages)

    return [own(y, device) for y, device in zip(results, devices, strict=True)]


def _as_numpy(y: Tensor, taken: list[Array]) -> Array:
    """Dense, writable, and apart from the arrays in `taken`, which it joins."""
    array = np.asarray(y if is_plain(y) else y.to_device(CPU))
    is_own = array.flags.writeable and not any(np.may_share_memory(array, x) for x in taken)
    taken.append(array if is_own and array.flags.c_contiguous else array.copy())
    return taken[-1]


def _as_own_tensor(y: Tensor, device: Device, taken: set[int]) -> Tensor:
    """A program's result is handed out as it is, so that a growing cache is not copied again."""
    view = y._view
    if view is None or y.resident != {device} or id(view.storage) in taken:
        return y.on(device).copy()
    taken.add(id(view.storage))
    is_dense = view.strided == Strided.dense(view.strided.spec, tuple(range(y.ndim)))
    return y.on(device) if is_dense else y.on(device).copy()
