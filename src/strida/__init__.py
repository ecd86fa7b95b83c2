"""strida: a tensor engine in pure Python that compiles its kernels on the spot.

Each module that is imported with a star lists its public names in `__all__`.
"""

# ruff: noqa: F403

import builtins as _builtins
import importlib as _importlib
import math as _math
import typing as _typing

import numpy as _np

from strida import ops as ops
from strida.core import dtypes as _dtypes
from strida.core.errors import *
from strida.core.pool_config import PoolConfig as PoolConfig
from strida.functions import info as _info
from strida.functions import protocols as _protocols  # noqa: F401  (Tensor's methods call it.)
from strida.functions import sequences as _sequences  # noqa: F401  (They call this too.)
from strida.functions.arithmetic import *
from strida.functions.arranging import *
from strida.functions.creation import *
from strida.functions.distances import *
from strida.functions.indexing import *
from strida.functions.padding import *
from strida.functions.pooling.downsampling import *
from strida.functions.pooling.functions import *
from strida.functions.pooling.sorting import *
from strida.functions.products import *
from strida.functions.reductions import *
from strida.functions.searching import *
from strida.functions.types import *
from strida.functions.views import *
from strida.functions.writing import *
from strida.tensor.devices import *
from strida.tensor.tensor import Tensor as Tensor
from strida.transforms import custom as _custom
from strida.transforms.control import *
from strida.transforms.gradients import *
from strida.transforms.jit import *
from strida.transforms.program import *
from strida.transforms.program import CompiledGraph as _CompiledGraph

Program = _CompiledGraph
ops.register = _custom.register

__version__ = "0.1.0"
__array_api_version__ = _info.VERSIONS[-1]
__array_namespace_info__ = _info.NamespaceInfo

e = _math.e
inf = _math.inf
nan = _math.nan
pi = _math.pi
newaxis = None

bool = _np.dtype("bool")
int8 = _np.dtype("int8")
int16 = _np.dtype("int16")
int32 = _np.dtype("int32")
int64 = _np.dtype("int64")
uint8 = _np.dtype("uint8")
uint16 = _np.dtype("uint16")
uint32 = _np.dtype("uint32")
uint64 = _np.dtype("uint64")
float16 = _np.dtype("float16")
float32 = _np.dtype("float32")
float64 = _np.dtype("float64")
complex64 = _np.dtype("complex64")
complex128 = _np.dtype("complex128")

_SUBMODULES = ("fft", "linalg", "ndimage", "nn", "onnx", "optim", "torch")
_CHECKPOINTS = ("load_checkpoint", "save_checkpoint")  # Files and JSON are slow to import.
_LAYERS = (
    "backends",
    "checkpoints",
    "chunked",
    "compiler",
    "core",
    "export",
    "functions",
    "kernel",
    "runtime",
    "transforms",
)

if _typing.TYPE_CHECKING:
    from strida import fft as fft
    from strida import linalg as linalg
    from strida import ndimage as ndimage
    from strida import nn as nn
    from strida import onnx as onnx
    from strida import optim as optim
    from strida.checkpoints import *

    bfloat16: _dtypes.DType
else:
    del tensor  # noqa: F821  (The package would pass for PyTorch's function of that name.)

    # A star import keeps the builtins, such as `sum`, and loads no submodule.
    __all__ = [
        name
        for name in (*globals(), *_CHECKPOINTS)
        if not name.startswith("_") and name not in _LAYERS and not hasattr(_builtins, name)
    ]

    def __getattr__(name):
        if name == "bfloat16":
            return _dtypes.bfloat16()
        if name in _CHECKPOINTS:
            return getattr(_importlib.import_module("strida.checkpoints"), name)
        if name in _SUBMODULES:
            return _importlib.import_module(f"strida.{name}")
        advice = "; use asarray" if name in ("array", "tensor") else ""
        raise AttributeError(f"module 'strida' has no attribute {name!r}{advice}")

    def __dir__():
        return [name for name in (*globals(), *_CHECKPOINTS, *_SUBMODULES) if name not in _LAYERS]
