"""What the Array API standard lets a library ask about a namespace."""

import numpy as np

from strida.core import dtypes
from strida.core.device import Device
from strida.core.dtypes import DType
from strida.core.limits import MOST_AXES
from strida.functions.types import Kind, isdtype
from strida.tensor.devices import CPU, as_device, devices

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class NamespaceInfo:
    def capabilities(self) -> dict[str, bool | int]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> Device:
        return CPU

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices())

    def default_dtypes(self, *, device: Device | str | None = None) -> dict[str, DType]:
        return {
            "real floating": dtypes.FLOAT64
            if as_device(device).has_type(dtypes.FLOAT64)
            else dtypes.FLOAT32,
            "complex floating": np.dtype("complex128"),
            "integral": dtypes.INT64,
            "indexing": dtypes.INT64,
        }

    def dtypes(
        self, *, device: Device | str | None = None, kind: Kind | None = None
    ) -> dict[str, DType]:
        """The standard's types. It has no place for float16 and bfloat16."""
        standard = [name for name in dtypes.ALL if name not in ("float16", "bfloat16")]
        standard = [name for name in standard if as_device(device).has_type(np.dtype(name))]
        return {name: np.dtype(name) for name in standard if kind is None or isdtype(name, kind)}
