"""Runs float16 and bfloat16 nodes in float32, as ONNX Runtime does on the CPU.

An operator gets float32 inputs. Its results stay float32, marked with the type that ONNX gives
them, and are rounded only where the model can tell: at the outputs of a graph or a subgraph, and
before the operators that `_needs_declared_types` names. A cast to a half type rounds by itself.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from strida.core import dtypes
from strida.core.dtypes import FLOAT32, DType
from strida.functions.types import cast
from strida.onnx.description import TYPE_ATTRIBUTES, OnnxNode
from strida.onnx.operators.elementwise import BINARY
from strida.onnx.operators.values import tensor
from strida.tensor.tensor import Tensor

# From a node's inputs to its results by name.
Evaluate: TypeAlias = Callable[[list[Any]], dict[str, Any]]

# A float result has the type of the node's first float input, unless an attribute sets it or it is
# listed here: for each output, the input whose type it has, or None if it is float32 anyway.
TYPE_SOURCES: dict[str, tuple[int | None, ...]] = {
    "Attention": (0, 0, 2),
    "BatchNormalization": (0, 3, 3),
    "LayerNormalization": (0, None, None),
    "LinearAttention": (0, 3, 3),
    "OneHot": (2,),
    "RMSNormalization": (1,),
    "com.microsoft.SkipLayerNormalization": (0, None, None),
}
# These put a value into a container, or look at its bits.
ROUNDING = (
    "BitCast",
    "IsInf",
    "Optional",
    "SequenceConstruct",
    "SequenceInsert",
    "SplitToSequence",
)


class Widened(NamedTuple):
    """A float32 tensor that stands for one of a half type."""

    tensor: Tensor
    dtype: DType


def unmarked(x: Any) -> Any:
    return x.tensor if type(x) is Widened else x


def widened(x: Any) -> Any:
    return _marked(cast(x, FLOAT32), x.dtype) if _is_half_tensor(x) else x


def rounded(x: Any) -> Any:
    """x in its declared type."""
    return cast(x.tensor, x.dtype) if type(x) is Widened else x


def has_halves(inputs: Sequence[Any]) -> bool:
    return any(type(x) is Widened or _is_half_tensor(x) for x in inputs)


def in_float32(node: OnnxNode, inputs: list[Any], evaluate: Evaluate) -> dict[str, Any]:
    """The results of a node that has inputs of a half type."""
    if _needs_declared_types(node, inputs):
        return evaluate(list(map(rounded, inputs)))
    if node.op in ("Cast", "CastLike"):
        return _converted(node, inputs, evaluate)
    results = evaluate([unmarked(widened(x)) for x in inputs])
    if any(node.attributes.get(name) for name in TYPE_ATTRIBUTES):
        return results
    return {
        name: _marked(results[name], _result_type(node, position, inputs))
        for position, name in enumerate(node.outputs)
        if name
    }


def _is_half_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and dtypes.is_half(x.dtype)


def _marked(y: Tensor, dtype: DType) -> Any:
    is_wider = y.dtype == FLOAT32 and dtypes.is_half(dtype)
    return Widened(y, dtype) if is_wider else y


def _needs_declared_types(node: OnnxNode, inputs: list[Any]) -> bool:
    if node.op in BINARY:  # They refuse operands of two types.
        return len({x.dtype for x in inputs}) > 1
    if node.op == "Gather":  # It only moves values, so a table needs no float32 copy.
        return type(inputs[0]) is not Widened
    return node.op in ROUNDING or bool(node.subgraphs)


def _converted(node: OnnxNode, inputs: list[Any], evaluate: Evaluate) -> dict[str, Any]:
    """As in ONNX Runtime, a cast to the type that a value is declared to have does nothing."""
    x, *others = inputs
    results = evaluate([unmarked(x), *(tensor(0, like.dtype) for like in others)])
    return {name: x if y.dtype == x.dtype else y for name, y in results.items()}


def _result_type(node: OnnxNode, position: int, inputs: list[Any]) -> DType:
    sources, given = TYPE_SOURCES.get(node.op, ()), inputs
    if position < len(sources):
        if (source := sources[position]) is None:
            return FLOAT32
        given = inputs[source : source + 1] + inputs  # That input may be left out.
    return next(filter(dtypes.is_float, (x.dtype for x in given if x is not None)))
