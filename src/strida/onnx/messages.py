"""ONNX's protobuf messages, without the rest of its package.

Importing onnx takes several times as long as loading a model and running it once, so its generated
module is loaded on its own. Protobuf gives a later `import onnx` the same classes.
"""

import importlib.machinery
import importlib.util
from typing import Any


def _load() -> Any:
    package: Any = importlib.util.find_spec("onnx")
    folders = package.submodule_search_locations
    spec: Any = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


proto = _load()
