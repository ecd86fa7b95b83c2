"""The back end of `torch.compile`.

Dynamo captures a graph, and AOTAutograd turns it into functional ATen operators and adds its
backward pass. From there:

- `decompositions.py` says which operators PyTorch writes in terms of simpler ones.
- `saving.py` cuts the joint graph into a forward and a backward graph, with `recomputing.py`.
- `splitting.py` groups each graph's nodes into segments for strida, and leaves the rest to PyTorch.
- `segments.py` compiles and runs a segment. `translation.py` traces its nodes, by the rules in
  `operators/`, and `extents.py` gives PyTorch's symbolic sizes their named extents.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from strida.core.errors import ArgumentError
from strida.torch.decompositions import decompositions
from strida.torch.saving import partition
from strida.torch.splitting import Splitter


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """PyTorch calls it for each graph, with the `mode` and `options` given to `torch.compile`."""
    unknown = [f"mode={mode!r}"] if mode else sorted(set(options or ()) - {"frozen"})
    if unknown:
        raise ArgumentError(f"strida's only option is 'frozen', but it got {', '.join(unknown)}")
    backend = aot_autograd(
        fw_compiler=_forward,
        bw_compiler=_backward,
        inference_compiler=functools.partial(_inference, bool((options or {}).get("frozen"))),
        partition_fn=partition,
        decompositions=decompositions(),
    )
    compiled: Callable[..., Any] = backend(module, inputs)
    return compiled


def _forward(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    metadata = TracingContext.get().fw_metadata
    # The backward pass overwrites nothing that was saved. Unless PyTorch knows that, it refuses
    # `retain_graph` once a backward pass has run without it.
    metadata.bw_donated_idxs = []
    return Splitter(module).runnable(first_saved=metadata.num_forward)


def _backward(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return Splitter(module, reads_saved=True).runnable()


def _inference(
    is_frozen: bool, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    metadata = TracingContext.get().fw_metadata
    weights = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)
    return Splitter(module, frozen=weights if is_frozen else ()).runnable()
