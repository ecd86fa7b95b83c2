"""Decides what the forward pass saves for the backward pass.

PyTorch's partitioner makes the cut. Before it does, the backward nodes of the joint graph give up
the operands that strida's kernels do not read, and those that are cheap to compute again. They
get no new operand that the caller or the model may overwrite between the passes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._prims.rng_prims import run_with_rng_state
from torch.utils.checkpoint import CheckpointPolicy

from strida.torch.decompositions import is_random
from strida.torch.nodes import Source, fake_of, is_item, is_view, sources_of_symbols
from strida.torch.operators.pooling import saves_local_argmax
from strida.torch.recomputing import is_forward, recompute_activations
from strida.torch.translation import objection_to

aten = torch.ops.aten
MAX_POOL_GRADIENTS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
    aten.adaptive_max_pool2d_backward.default,
    aten.adaptive_max_pool3d_backward.default,
)
ATTENTION_GRADIENT = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
UNIQUE = "strida_unique"


def partition(joint: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    joint.graph = _without_repeats(joint.graph)  # Now, since later it would undo the recomputing.
    sources = sources_of_symbols(joint.graph.find_nodes(op="placeholder"))
    returned = _returned(joint.graph)
    for node in list(joint.graph.nodes):
        if node.target in MAX_POOL_GRADIENTS:
            _spare_indices(node, sources)
        elif node.target is aten.hardtanh_backward.default:
            _read_result(node, returned)
        elif node.target is ATTENTION_GRADIENT and not objection_to(node, sources):
            # strida's gradient reads neither the result nor its logsumexp.
            node.args = (*node.args[:4], None, None, *node.args[6:])
    _save_what_overwritten_inputs_give(joint.graph)
    recompute_activations(joint.graph)
    # A saved view would be a second copy of its base.
    with config.patch(recompute_views=True, cse=False):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    _describe_redrawn(backward.graph)
    return forward, backward


def _returned(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory the caller gets, and so may write to."""
    (output,) = graph.find_nodes(op="output")
    found = set()
    for node in output.all_input_nodes:
        found.add(node)
        while is_view(node) or is_item(node):
            found.add(node := node.args[0])
    return found


def _without_repeats(graph: fx.Graph) -> fx.Graph:
    """Merge common subexpressions, but for random draws and for what is returned.

    PyTorch's pass would merge two calls of `randn_like`, or two returned sorts. So each of those
    has a keyword of its own while the pass runs.
    """
    returned = _returned(graph)
    for node in graph.nodes:
        if is_random(node.target) or (node in returned and node.op == "call_function"):
            node.update_kwarg(UNIQUE, node.name)
    merged = fx_graph_cse(graph)
    for node in merged.nodes:
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != UNIQUE}
    return merged


def _save_what_overwritten_inputs_give(graph: fx.Graph) -> None:
    """The backward pass cannot compute anything again from an input that has been overwritten."""
    (output,) = graph.find_nodes(op="output")
    overwritten = [
        each.mutated_input
        for each in output.meta["desc"]
        if isinstance(each, InputMutationAOTOutput)
    ]
    readers = [n for n in graph.find_nodes(op="placeholder") if n.meta["desc"] in overwritten]
    while readers:
        node = readers.pop()
        if node.op == "placeholder" or is_view(node):
            readers += node.users
        elif is_forward(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _describe_redrawn(graph: fx.Graph) -> None:
    """The partitioner gives no fakes to the random numbers that a checkpoint draws again."""
    for node in graph.find_nodes(op="call_function", target=run_with_rng_state):
        (_, operator, *args), kwargs = fx.node.map_arg((node.args, node.kwargs), fake_of)
        with TracingContext.get().fake_mode:
            node.meta["val"] = operator(*args, **kwargs)


def _read_result(gradient: fx.Node, returned: set[fx.Node]) -> None:
    """The result of ReLU6 tells what was clipped, and the next layer saves it anyway."""
    x, *bounds = gradient.args[1:]
    # The test is exact only if the type holds the bounds, as it does small whole numbers.
    if not all(isinstance(bound, int | float) and bound in range(-256, 257) for bound in bounds):
        return
    for user in [user for user in x.users if user not in returned]:
        if user.target is aten.hardtanh.default and list(user.args[1:]) == bounds:
            gradient.update_arg(1, user)


def _spare_indices(gradient: fx.Node, sources: Mapping[str, Source]) -> None:
    """Save a byte for each window in place of 8, or nothing if x must give the argmax again."""
    indices = gradient.args[-1]
    forward = indices.args[0] if is_item(indices) else None
    if forward is None or forward.args[0] is not gradient.args[1] or objection_to(forward, sources):
        return
    readers = [user for item in forward.users if item.args[1] == 1 for user in item.users]
    if readers != [gradient] or not saves_local_argmax(forward):
        gradient.update_arg(len(gradient.args) - 1, None)
        return
    y, wide = fake_of(forward)
    with wide.fake_mode:
        indices.meta["val"] = torch.empty_like(wide, dtype=torch.uint8)
    forward.meta["val"] = y, fake_of(indices)
