"""What each ONNX operator means, as a function of strida's tensors. Importing fills `TABLE`."""

from strida.onnx.operators import (  # noqa: F401
    activations,
    arranging,
    attention,
    control,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    losses,
    microsoft,
    microsoft_quantised,
    normalisation,
    pooling,
    products,
    quantised,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    signals,
)
from strida.onnx.operators.control import OnnxSubgraph
from strida.onnx.operators.creation import RANDOM, is_random, seeded_generator
from strida.onnx.operators.table import TABLE

__all__ = ["RANDOM", "TABLE", "OnnxSubgraph", "is_random", "seeded_generator"]
