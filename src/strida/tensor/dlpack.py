"""Sharing memory through DLPack.

NumPy and CuPy do the work, but NumPy does not know bfloat16. Such data crosses as uint16, and the
type code in the capsule is changed on the way.
"""

import ctypes
from collections.abc import Callable
from typing import Any, Protocol, TypeGuard, TypeVar

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array, DType
from strida.core.errors import DeviceError, DTypeError, ExchangeError

CPU_DEVICE, CUDA_DEVICE = 1, 2
# The host can address it, but would not wait for the GPU's work on it.
MANAGED_DEVICE = 13
DEVICE_TYPES = {"cpu": CPU_DEVICE, "cuda": CUDA_DEVICE, "opencl": 4}
UNSIGNED_CODE = 1
BFLOAT_CODE = 4
# Where DLTensor.dtype.code lies in each kind of capsule (dlpack.h, 64-bit platforms).
CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
DEVICE_BEFORE_CODE = 12  # DLTensor.device and DLTensor.ndim lie between.

FLAGS_OFFSET, READ_ONLY_FLAG = 24, 1  # Only a versioned capsule has flags.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


T = TypeVar("T")


class Producer(Protocol):
    """An array that offers its memory through DLPack."""

    @property
    def __dlpack__(self) -> Callable[..., object]: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + CODE_OFFSETS[name])


def _is_read_only(capsule: object) -> bool:
    if (name := _capsule_name(capsule)) != b"dltensor_versioned":
        return False
    flags = ctypes.c_uint64.from_address(_capsule_pointer(capsule, name) + FLAGS_OFFSET)
    return bool(flags.value & READ_ONLY_FLAG)


class Relabelled:
    """Stands between a producer and a consumer, and passes bfloat16 off as uint16."""

    def __init__(self, producer: Producer) -> None:
        # PyTorch can hold a negation or a conjugation as a flag, which DLPack has no place for.
        for resolve in ("resolve_neg", "resolve_conj"):
            producer = getattr(producer, resolve)() if hasattr(producer, resolve) else producer
        self.producer = producer
        self.was_bfloat = self.was_read_only = False

    def __dlpack__(self, **options: object) -> object:
        capsule = self.producer.__dlpack__(**options)
        code, self.was_read_only = _type_code(capsule), _is_read_only(capsule)
        if code.value == BFLOAT_CODE:
            code.value, self.was_bfloat = UNSIGNED_CODE, True
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.producer.__dlpack_device__()

    def real_type(self, dtype: DType) -> DType:
        return dtypes.bfloat16() if self.was_bfloat else dtype


class Capsule:
    """A producer that hands over a capsule which someone has made already."""

    def __init__(self, capsule: object) -> None:
        if type(capsule).__name__ != "PyCapsule" or _capsule_name(capsule) not in CODE_OFFSETS:
            raise ExchangeError(f"this {type(capsule).__name__} is not an unused DLPack capsule")
        self.capsule = capsule

    def __dlpack__(self, **options: object) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        place = ctypes.addressof(_type_code(self.capsule)) - DEVICE_BEFORE_CODE
        device_type, number = (ctypes.c_int32 * 2).from_address(place)
        return device_type, number


def borrow(producer: Producer) -> Array:
    if is_on_cuda(producer):
        kind = type(producer).__name__
        raise DeviceError(f"this {kind} is in a GPU's memory; wrap it with sd.asarray first")
    source = Relabelled(producer)
    array: Array = imported(np.from_dlpack, source)
    return array.view(source.real_type(array.dtype)) if source.was_bfloat else array


def imported(consume: Callable[..., T], source: Relabelled) -> T:
    try:
        return consume(source)
    except (BufferError, RuntimeError, ValueError) as error:
        device = _device_type(source.producer)
        kind = DTypeError if device == CPU_DEVICE else DeviceError
        raise kind(f"cannot read this {type(source.producer).__name__}: {error}") from None


def has_pending_flag(producer: Any) -> bool:
    """Whether `borrow` gives a copy."""
    return hasattr(producer, "is_conj") and bool(producer.is_conj() or producer.is_neg())


def _device_type(producer: Producer) -> int | None:
    try:
        return int(producer.__dlpack_device__()[0])
    except ValueError:  # A device that DLPack has no name for.
        return None


def is_on_cuda(value: Any) -> TypeGuard[Producer]:
    return hasattr(value, "__dlpack_device__") and _device_type(value) in (
        CUDA_DEVICE,
        MANAGED_DEVICE,
    )


def refuse_negative_strides(strides: tuple[int, ...], consumer: str) -> None:
    """`consumer` is the module that asks. PyTorch does not refuse them: it ends the process."""
    if consumer.startswith("torch.") and min(strides, default=0) < 0:
        raise ExchangeError("PyTorch cannot take negative strides; pass x.copy()")


def export(array: Array, options: dict[str, object], consumer: str) -> object:
    refuse_negative_strides(array.strides, consumer)
    is_bfloat = array.dtype.kind == "V"
    return capsule_of(array.view(np.uint16) if is_bfloat else array, options, is_bfloat)


def capsule_of(array: Producer, options: dict[str, object], is_bfloat: bool) -> object:
    try:
        capsule = array.__dlpack__(**options)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ExchangeError(f"cannot export this tensor through DLPack: {error}") from None
    if is_bfloat:
        _type_code(capsule).value = BFLOAT_CODE
    return capsule
