"""Has the backward pass compute cheap activations again, so that they need not be saved.

The gradient of a norm or of GELU needs that layer's input, and the next layer's needs its result.
Saving both doubles the memory, though one pass over the input gives the result.
"""

from typing import Any

import torch
from torch import fx

from strida.torch.nodes import dense_order, fake_of, is_item, is_view

aten = torch.ops.aten
TAG = "partitioner_tag"  # It tells PyTorch's partitioner which pass a node belongs to.
BATCH_NORM, LAYER_NORM = (
    aten._native_batch_norm_legit_functional.default,
    aten.native_layer_norm.default,
)
# The gradients of the first kind read their input, and those of the second their result.
SMOOTH = (aten.gelu.default, aten.silu.default)
CLIPPING = (aten.relu.default, aten.hardtanh.default)


def recompute_activations(graph: fx.Graph) -> None:
    """Give a joint graph's backward nodes copies of the cheap forward nodes that they read."""
    cheap = set(filter(_is_cheap, graph.nodes))
    copier = _Copier(graph, cheap)
    for node in list(filter(_is_backward, graph.nodes)):
        for operand in filter(cheap.__contains__, node.all_input_nodes):
            with graph.inserting_before(node):
                node.replace_input_with(operand, copier.copy_of(operand))


def is_forward(node: fx.Node) -> bool:
    return bool(node.op == "call_function" and node.meta.get(TAG) == "is_forward")


def _is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get(TAG) == "is_backward")


def _has_saved_input(node: fx.Node) -> bool:
    """A layer whose gradient is not wanted has none, and its input may be overwritten later."""
    return any(map(_is_backward, node.args[0].users))


def _is_cheap(node: fx.Node) -> bool:
    """Whether a forward node follows in one pass from what is saved anyway."""
    if not is_forward(node):
        return False
    if is_item(node):
        return _is_result_of_norm(node)
    if node.target in SMOOTH:
        return _has_saved_input(node)
    return (node.target in CLIPPING or is_view(node)) and _is_cheap(node.args[0])


def _is_result_of_norm(item: fx.Node) -> bool:
    norm, number = item.args
    has_statistics = norm.target is LAYER_NORM or (norm.target is BATCH_NORM and norm.args[5])
    # The statistics of half types are rounded, so they would not give the same result.
    if not has_statistics or number != 0 or fake_of(item).dtype.itemsize < 4:
        return False
    # Arithmetic keeps the strides of x, and a later view may rely on those of the result.
    has_same_strides = dense_order(fake_of(item)) == dense_order(fake_of(norm.args[0]))
    picked = {user.args[1] for user in norm.users}
    return has_same_strides and {1, 2} <= picked and _has_saved_input(norm)


class _Copier:
    def __init__(self, graph: fx.Graph, cheap: set[fx.Node]) -> None:
        self._graph, self._cheap = graph, cheap
        self._copies: dict[fx.Node, fx.Node] = {}

    def copy_of(self, node: fx.Node) -> fx.Node:
        """The node itself if it is not cheap."""
        if node not in self._copies and node in self._cheap:
            self._copies[node] = self._normalised(node) if is_item(node) else self._repeated(node)
        return self._copies.get(node, node)

    def _repeated(self, node: fx.Node) -> fx.Node:
        return self._call(node.target, self.copy_of(node.args[0]), *node.args[1:], **node.kwargs)

    def _normalised(self, item: fx.Node) -> fx.Node:
        norm = item.args[0]
        x, items = self.copy_of(norm.args[0]), {user.args[1]: user for user in norm.users}
        weight, bias = norm.args[2:4] if norm.target is LAYER_NORM else norm.args[1:3]
        steps = [(aten.sub.Tensor, items[1]), (aten.mul.Tensor, items[2])]
        steps += [(aten.mul.Tensor, weight), (aten.add.Tensor, bias)]
        channels = [-1, *[1] * (fake_of(x).ndim - 2)]
        for operator, operand in steps:
            if operand is not None and norm.target is BATCH_NORM:
                operand = self._call(aten.view.default, operand, channels)
            x = x if operand is None else self._call(operator, x, operand)
        return x

    def _call(self, operator: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(operator, args, kwargs)
        with fake_of(args[0]).fake_mode:
            node.meta["val"] = operator(*fx.node.map_arg(args, fake_of), **kwargs)
        node.meta[TAG] = "must_be_in_backward"
        return node
