"""Decides what the forward pass saves for the backward pass.

PyTorch's partitioner makes the cut. Before it does, the backward nodes of the joint graph give up
the operands that strida's kernels do not read, and those that are cheap to compute again.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition

from strida.torch.nodes import Source, fake_of, is_item, sources_of_symbols
from strida.torch.operators.pooling import saves_local_argmax
from strida.torch.recomputing import recompute_activations
from strida.torch.translation import objection_to

aten = torch.ops.aten
MAX_POOL_GRADIENTS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
    aten.adaptive_max_pool2d_backward.default,
    aten.adaptive_max_pool3d_backward.default,
)
ATTENTION_GRADIENT = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def partition(joint: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    joint.graph = fx_graph_cse(joint.graph)  # Now, since later it would undo the recomputing.
    sources = sources_of_symbols(joint.graph.find_nodes(op="placeholder"))
    for node in list(joint.graph.nodes):
        if node.target in MAX_POOL_GRADIENTS:
            _spare_indices(node, sources)
        elif node.target is aten.hardtanh_backward.default:
            _read_result(node)
        elif node.target is ATTENTION_GRADIENT and not objection_to(node, sources):
            node.args = (
                *node.args[:4],
                None,
                None,
                *node.args[6:],
            )  # The result and its logsumexp.
    recompute_activations(joint.graph)
    # A saved view would be a second copy of its base.
    with config.patch(recompute_views=True, cse=False):
        return min_cut_rematerialization_partition(joint, inputs, **options)


def _read_result(gradient: fx.Node) -> None:
    """The result of ReLU6 tells what was clipped, and the next layer saves it anyway."""
    x, *bounds = gradient.args[1:]
    # The test is exact only if the type holds the bounds, as it does small whole numbers.
    if not all(isinstance(bound, int | float) and bound in range(-256, 257) for bound in bounds):
        return
    for user in list(x.users):
        if user.target is aten.hardtanh.default and list(user.args[1:]) == bounds:
            gradient.update_arg(1, user)


def _spare_indices(gradient: fx.Node, sources: Mapping[str, Source]) -> None:
    """Save a byte for each window in place of 8, or nothing if x must give the argmax again."""
    indices = gradient.args[-1]
    forward = indices.args[0] if is_item(indices) else None
    if forward is None or forward.args[0] is not gradient.args[1] or objection_to(forward, sources):
        return
    if len(indices.users) > 1 or not saves_local_argmax(forward):
        gradient.update_arg(len(gradient.args) - 1, None)
        return
    y, wide = fake_of(forward)
    with wide.fake_mode:
        indices.meta["val"] = torch.empty_like(wide, dtype=torch.uint8)
    forward.meta["val"] = y, fake_of(indices)
