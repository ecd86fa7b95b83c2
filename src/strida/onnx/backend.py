"""ONNX's Backend interface: `prepare(model).run(inputs)`."""

from collections.abc import Mapping, Sequence

from strida.core.errors import ArgumentError, ModelError
from strida.onnx.feeds import Feeds
from strida.onnx.messages import pb
from strida.onnx.model import ModelSource, load
from strida.onnx.reading import NEWEST_OPSET
from strida.onnx.session import InferenceSession
from strida.tensor.devices import search
from strida.tensor.tensor import ArrayLike

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: Feeds | ArrayLike, **options: object) -> tuple[object, ...]:
        """Inputs come by name or in order. Outputs can be looked up in both ways."""
        from onnx.backend.base import namedtupledict

        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [x.name for x in self._session.get_inputs()]
            if len(given) != len(names):
                raise ArgumentError(f"there are {len(given)} values for the inputs {names}")
            inputs = dict(zip(names, given, strict=True))
        results = namedtupledict("Outputs", [y.name for y in self._session.get_outputs()])
        return results(*self._session.run(None, inputs))


def supports_device(device: str) -> bool:
    return device == "CPU" or (device.startswith("CUDA") and bool(search("cuda").found))


def is_compatible(model: ModelSource, device: str = "CPU", **options: object) -> bool:
    try:
        load(model)
    except ModelError:
        return False
    return supports_device(device)


def prepare(model: ModelSource, device: str = "CPU", **options: object) -> Prepared:
    return Prepared(InferenceSession(model, device=device.lower()))


def run_model(
    model: ModelSource, inputs: Feeds | ArrayLike, device: str = "CPU", **options: object
) -> tuple[object, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: pb.NodeProto,
    inputs: Sequence[ArrayLike],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int = NEWEST_OPSET,
    **options: object,
) -> tuple[object, ...]:
    from onnx import helper

    given, results = (
        [helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (node.input, node.output)
    )
    opset = helper.make_opsetid(node.domain, opset_version)
    model = helper.make_model(
        helper.make_graph([node], "node", given, results), opset_imports=[opset]
    )
    return run_model(model, inputs, device)
