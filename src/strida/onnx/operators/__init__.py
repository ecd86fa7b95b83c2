"""What each ONNX operator means, as a function of strida's tensors. Importing fills `TABLE`."""

from strida.onnx.operators import (  # noqa: F401
    activations,
    arranging,
    attention,
    control,
    convolution,
    creation,
    detection,
    einsum,
    elementwise,
    indexing,
    losses,
    microsoft,
    microsoft_quantised,
    normalisation,
    pooling,
    products,
    quantised,
    randomness,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    signals,
    softmax,
)
from strida.onnx.operators.randomness import RANDOM, is_random, seeded_generator
from strida.onnx.operators.subgraphs import OnnxSubgraph
from strida.onnx.operators.table import TABLE

__all__ = ["RANDOM", "TABLE", "OnnxSubgraph", "is_random", "seeded_generator"]
