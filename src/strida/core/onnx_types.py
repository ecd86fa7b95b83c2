"""The data types that strida and ONNX share."""

from strida.core import dtypes
from strida.core.dtypes import DType
from strida.core.errors import DTypeError

# ONNX's name for each, and its number in TensorProto.DataType.
CODES = {
    "float": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9,
    "float16": 10, "double": 11, "uint32": 12, "uint64": 13, "bfloat16": 16,
}  # fmt: skip
NAMES = {code: name for name, code in CODES.items()}
NUMPY_NAMES = {"float": "float32", "double": "float64"}


def dtype_named(name: str) -> DType:
    return dtypes.as_dtype(NUMPY_NAMES.get(name, name))


def dtype_of(code: int) -> DType:
    if code not in NAMES:
        raise DTypeError(f"strida does not have ONNX's data type number {code}")
    return dtype_named(NAMES[code])


def code_of(dtype: DType) -> int:
    for name, code in CODES.items():
        if NUMPY_NAMES.get(name, name) == dtype.name:
            return code
    raise DTypeError(f"{dtype} cannot be written to ONNX")
