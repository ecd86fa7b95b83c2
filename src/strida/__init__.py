"""strida: a tensor engine in pure Python that compiles its kernels on the spot."""

import numpy as _np

from strida import ops
from strida.array.devices import device, devices, get_num_threads, set_num_threads
from strida.array.tensor import Tensor, asarray
from strida.core import dtypes as _dtypes
from strida.core.errors import (
    ArgumentError,
    BoundsError,
    DeviceError,
    DTypeError,
    ModelError,
    ShapeError,
    StridaError,
)
from strida.core.pool_config import PoolConfig
from strida.pooling.functions import (
    adaptive_avg_pool,
    adaptive_avg_pool_grad,
    adaptive_max_pool,
    adaptive_max_pool_grad,
    avg_pool,
    avg_pool_grad,
    lp_pool,
    lp_pool_grad,
    max_pool,
    max_pool_grad,
    max_unpool,
    min_pool,
    min_pool_grad,
    sum_pool,
    sum_pool_grad,
)

__version__ = "0.1.0"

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

# `bool` is left out so that a star import keeps the builtin, and `bfloat16` so that it stays fast.
__all__ = [
    "ArgumentError",
    "BoundsError",
    "DTypeError",
    "DeviceError",
    "ModelError",
    "PoolConfig",
    "ShapeError",
    "StridaError",
    "Tensor",
    "adaptive_avg_pool",
    "adaptive_avg_pool_grad",
    "adaptive_max_pool",
    "adaptive_max_pool_grad",
    "asarray",
    "avg_pool",
    "avg_pool_grad",
    "device",
    "devices",
    "float16",
    "float32",
    "float64",
    "get_num_threads",
    "int8",
    "int16",
    "int32",
    "int64",
    "lp_pool",
    "lp_pool_grad",
    "max_pool",
    "max_pool_grad",
    "max_unpool",
    "min_pool",
    "min_pool_grad",
    "ops",
    "set_num_threads",
    "sum_pool",
    "sum_pool_grad",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]


def __getattr__(name: str) -> _dtypes.DType:
    if name == "bfloat16":
        return _dtypes.bfloat16()
    raise AttributeError(f"module 'strida' has no attribute {name!r}")
