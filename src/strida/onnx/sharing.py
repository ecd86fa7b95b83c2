"""Tells weights that are really tied from those that an exporter merged for being equal.

PyTorch's TorchScript exporter keeps one of several equal tensors and writes the others as Identity
nodes. Its torch.export exporter has all their nodes read one initializer. Either way, the ones and
zeros of fresh layers would train as one.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from strida.core import dtypes, weight_names
from strida.core.dtypes import Array
from strida.onnx import exporters, skeleton
from strida.onnx.messages import pb

# A node, and the position of one of its inputs.
Read = tuple[pb.NodeProto, int]


def split_merged(
    graph: pb.GraphProto, array_of: Callable[[pb.TensorProto], Array]
) -> dict[str, str]:
    """Have each owner of a merged initializer read a copy, and return the source of each copy.

    The caller adds the copies. All get new names, so that the old one can stand for them all.
    """
    reads, owners = _reads(graph), exporters.Owners(graph)
    # What is fed, returned or read in a subgraph has to keep its name.
    kept = {x.name for x in (*graph.input, *graph.output)}
    kept.update(*(skeleton.reads(node) for node in graph.node if _has_subgraphs(node)))
    shared = {
        tensor.name: array
        for tensor in graph.initializer
        if len(reads[tensor.name]) > 1 and tensor.name not in kept
        if tensor.dims or _is_scalar_parameter(tensor.name, reads[tensor.name])
        if dtypes.is_float((array := array_of(tensor)).dtype)
    }
    fresh = {name for name, array in shared.items() if is_ones_or_zeros(array)}
    is_spelled_out = any(node.op_type == "Identity" for name in fresh for node, _ in reads[name])
    if is_spelled_out and any(map(exporters.has_scope, graph.node)):
        return {}  # The exporter's merges are its Identity nodes, so any other sharing is meant.
    sources: dict[str, str] = {}
    taken = {*reads, *kept, *skeleton.weight_names(graph)}
    taken.update(name for node in graph.node for name in node.output[:])
    for name in shared:
        direct = [(node, n) for node, n in reads[name] if node.op_type != "Identity"]
        is_noted = all(exporters.parameter_read(*read) for read in direct)
        if name in fresh or is_noted or not shared[name].ndim:
            groups = _by_owner(direct, owners)
            copies = weight_names.copy_names(name, len(groups))
            if len(groups) > 1 and taken.isdisjoint(copies):
                for copy, group in zip(copies, groups, strict=True):
                    sources[copy] = name
                    for node, position in group:
                        node.input[position] = copy
    return sources


def untie(
    model: pb.ModelProto, constants: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, str]]:
    """Make each Identity of a weight a constant of its own.

    Returns those constants, and the source of each that is the same weight in truth.
    """
    graph, fed = model.graph, {x.name for x in model.graph.input}
    is_pytorch = exporters.is_pytorch(model)
    identities = [
        node
        for node in graph.node
        if node.op_type == "Identity" and len(node.input) == len(node.output) == 1
        if node.input[0] not in fed and (source := constants.get(node.input[0])) is not None
        if dtypes.is_float(source.dtype)
        if source.ndim or (is_pytorch and not exporters.is_generated(node.input[0]))
    ]
    sources = {node.output[0]: node.input[0] for node in identities}
    untied = {name: constants[source] for name, source in sources.items()}
    if untied and is_pytorch:
        tied = _tied_in_pytorch(graph, sources, untied)
    else:
        tied = [name for name, array in untied.items() if not is_ones_or_zeros(array)]
    for node in identities:
        node.op_type = "Constant"
        del node.input[:]
    return untied, {name: sources[name] for name in tied}


def _tied_in_pytorch(
    graph: pb.GraphProto, sources: Mapping[str, str], arrays: Mapping[str, Array]
) -> list[str]:
    """A tied parameter has one name, but each use of it may be transposed or reshaped anew."""
    reads, owners = _reads(graph), exporters.Owners(graph)
    varied = {name for name, array in arrays.items() if not _is_uniform(array)}
    has_cloned_layers = not all(map(exporters.is_generated, varied))

    def owners_of(name: str) -> set[Hashable]:
        return {owners.of(*read) for read in reads[name]} - {None}

    return [
        name
        for name, source in sources.items()
        if exporters.is_generated(name)
        if (name in varied and not has_cloned_layers) or owners_of(name) & owners_of(source)
    ]


def _reads(graph: pb.GraphProto) -> defaultdict[str, list[Read]]:
    reads = defaultdict(list)
    for node in graph.node:
        for position, name in enumerate(node.input[:]):
            reads[name].append((node, position))
    return reads


def _by_owner(reads: Iterable[Read], owners: exporters.Owners) -> list[list[Read]]:
    """A read of which the file says nothing is taken to be a layer of its own."""
    groups = defaultdict(list)
    for number, read in enumerate(reads):
        groups[owners.of(*read) or number].append(read)
    return list(groups.values())


def _is_scalar_parameter(name: str, reads: Iterable[Read]) -> bool:
    is_noted = any(exporters.parameter_read(*read) for read in reads)
    return is_noted and not exporters.is_generated(name)


def _has_subgraphs(node: pb.NodeProto) -> bool:
    return any(attribute.type == attribute.GRAPH for attribute in node.attribute[:])


def _is_uniform(array: Array) -> bool:
    return array.size > 0 and bool((array == array.flat[0]).all())


def is_ones_or_zeros(array: Array) -> bool:
    return array.size > 0 and float(array.flat[0]) in (0, 1) and _is_uniform(array)
