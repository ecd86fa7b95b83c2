"""Makes `import onnxruntime` give strida."""

import importlib.machinery
import sys
from collections.abc import Mapping
from types import ModuleType

from strida.core.errors import ModelError, StridaError

# The release whose interface is followed. Packages compare it with the oldest that they can use.
ONNXRUNTIME_VERSION = "1.32.0"
# What packages catch. Strida's own errors are split along other lines.
ERRORS = {
    **dict.fromkeys(["EPFail", "Fail", "InvalidArgument", "RuntimeException"], StridaError),
    **dict.fromkeys(
        ["InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented"], ModelError
    ),
}
INNER_MODULES = ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")


def install() -> None:
    """From now on, `import onnxruntime` in this process gives strida."""
    ours = sys.modules["strida.onnx"]
    names = {name: getattr(ours, name) for name in ours.__all__}
    if getattr(sys.modules.get("onnxruntime"), "install", None) is install:
        return
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    inner = {name: _module(f"onnxruntime.capi.{name}", names | ERRORS) for name in INNER_MODULES}
    capi = _module("onnxruntime.capi", inner)
    _module("onnxruntime", names | {"__version__": ONNXRUNTIME_VERSION, "capi": capi})


def _module(name: str, contents: Mapping[str, object]) -> ModuleType:
    module = sys.modules[name] = ModuleType(name, "strida, in the place of onnxruntime.")
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(contents, __spec__=spec, __path__=[])
    return module
