"""Sharing memory through DLPack.

NumPy does the work, but it does not know bfloat16. Such data crosses as uint16, and the type
code in the capsule is changed on the way.
"""

import ctypes
from typing import Any

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.errors import DeviceError, DTypeError, ExchangeError

CPU_DEVICE = 1
UNSIGNED_CODE = 1
BFLOAT_CODE = 4
# Where DLTensor.dtype.code lies in each kind of capsule (dlpack.h, 64-bit platforms).
CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + CODE_OFFSETS[name])


class _Relabelled:
    """Stands between a producer and NumPy, and passes bfloat16 off as uint16."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.was_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == BFLOAT_CODE:
            code.value, self.was_bfloat = UNSIGNED_CODE, True
        return capsule


def borrow(producer: Any) -> Array:
    # PyTorch can hold a negation or a conjugation as a flag, which DLPack has no place for.
    for resolve in ("resolve_neg", "resolve_conj"):
        producer = getattr(producer, resolve)() if hasattr(producer, resolve) else producer
    source = _Relabelled(producer)
    try:
        array: Array = np.from_dlpack(source)
    except (BufferError, RuntimeError, ValueError) as error:
        kind = DTypeError if _is_on_cpu(producer) else DeviceError
        raise kind(f"cannot read this {type(producer).__name__}: {error}") from None
    return array.view(dtypes.bfloat16()) if source.was_bfloat else array


def has_pending_flag(producer: Any) -> bool:
    """Whether `borrow` gives a copy."""
    return hasattr(producer, "is_conj") and bool(producer.is_conj() or producer.is_neg())


def _is_on_cpu(producer: Any) -> bool:
    try:
        return bool(producer.__dlpack_device__()[0] == CPU_DEVICE)
    except ValueError:  # A device that DLPack has no name for.
        return False


def export(array: Array, options: dict[str, Any], consumer: str) -> object:
    """`consumer` is the module that asks."""
    if consumer.startswith("torch.") and min(array.strides, default=0) < 0:
        # It does not refuse them: it ends the process.
        raise ExchangeError("PyTorch cannot take negative strides; pass x.copy()")
    is_bfloat = array.dtype.kind == "V"
    try:
        capsule = (array.view(np.uint16) if is_bfloat else array).__dlpack__(**options)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ExchangeError(f"cannot export this tensor through DLPack: {error}") from None
    if is_bfloat:
        _type_code(capsule).value = BFLOAT_CODE
    return capsule
