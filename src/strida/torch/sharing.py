"""Sharing memory and threads with PyTorch."""

from contextlib import AbstractContextManager

import numpy as np
import torch

from strida.core import dtypes
from strida.core.dtypes import Array, DType
from strida.tensor.devices import CPU
from strida.tensor.tensor import ArrayLike

_NAMES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): np.dtype(name) for name in _NAMES}
DTYPES[torch.bfloat16] = dtypes.bfloat16()


def as_array(x: torch.Tensor) -> Array:
    """By DLPack, since `numpy()` would forbid resizing x ever after."""
    if x.dtype == torch.bfloat16:  # Which NumPy does not take.
        return np.from_dlpack(x.detach().view(torch.int16)).view(dtypes.bfloat16())
    return np.from_dlpack(x.detach())


def as_torch(x: ArrayLike) -> torch.Tensor:
    array = np.asarray(x)
    if array.dtype.kind == "V":
        # Detached, since autograd forbids writing into a view that a function returns.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


def on_its_threads() -> AbstractContextManager[None]:
    """Run kernels on PyTorch's OpenMP threads, so that two pools do not compete for the cores."""
    return CPU.using_openmp(torch._C.__file__, torch.get_num_threads())
