"""ONNX's protobuf messages, without the rest of its package.

Importing onnx takes several times as long as loading a model and running it once. So its generated
module is loaded on its own, under its real name, where a later `import onnx` finds it.
"""

import importlib.machinery
import importlib.util
import sys
from typing import Any

NAME = "onnx.onnx_ml_pb2"


def _load() -> Any:
    if NAME not in sys.modules:
        package: Any = importlib.util.find_spec("onnx")
        spec: Any = importlib.machinery.PathFinder.find_spec(
            NAME, package.submodule_search_locations
        )
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules.setdefault(NAME, module)
    return sys.modules[NAME]


proto = _load()
