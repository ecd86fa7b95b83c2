"""ONNX's protobuf messages, without the rest of its package.

Importing onnx takes several times as long as loading a model and running it once, so its generated
module is loaded on its own. Protobuf gives a later `import onnx` the same classes.

Loops over every node slice its repeated fields, as in `node.input[:]`. That takes a third as long
as iterating over one, which ends with an exception.
"""

import importlib.machinery
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING


def _load() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    folders = package.submodule_search_locations if package else []
    spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'onnx'", name="onnx")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _load()

__all__ = ["pb"]
