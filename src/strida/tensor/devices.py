"""The devices that this process can use."""

import importlib
import threading
from typing import NamedTuple

from strida.backends.cpu.device import CpuDevice
from strida.core import cache, memo
from strida.core.device import Device
from strida.core.errors import DeviceError

__all__ = ["clear_caches", "device", "devices", "get_num_threads", "set_num_threads"]

CPU = CpuDevice()
BACKENDS = ("cuda", "opencl")  # Each has an extra of the same name.


class Search(NamedTuple):
    found: list[Device]
    obstacle: str = ""  # Why nothing was found, and what would help.


_searches: dict[str, Search] = {}
_lock = threading.Lock()


def search(backend: str) -> Search:
    """A back end is slow to import, so that waits until someone asks for it."""
    with _lock:
        if backend not in _searches:
            _searches[backend] = _search(backend)
        return _searches[backend]


def _search(backend: str) -> Search:
    try:
        return Search(importlib.import_module(f"strida.backends.gpu.drivers.{backend}").find())
    except ImportError as error:
        cause = str(error).strip().splitlines()[0]
        return Search([], f"its packages are missing ({cause}); pip install 'strida[{backend}]'")
    except DeviceError as error:
        return Search([], str(error))


def devices() -> list[Device]:
    """The CPU, then the CUDA devices, then the OpenCL ones."""
    return [CPU, *(found for backend in BACKENDS for found in search(backend).found)]


def device(name: Device | str) -> Device:
    """The device named "cpu", "cuda:N" or "opencl:N". "cuda" and "opencl" are number 0."""
    if name is CPU or (isinstance(name, str) and name == "cpu"):
        return CPU
    if not isinstance(name, str) and hasattr(name, "is_host"):
        return name
    backend, colon, _ = name.partition(":") if isinstance(name, str) else ("", "", "")
    found, obstacle = search(backend) if backend in BACKENDS else Search([])
    for each in found:
        if each.name == (name if colon else f"{name}:0"):
            return each
    if obstacle:
        raise DeviceError(f"{name} is not available: {obstacle}")
    known = ", ".join(each.name for each in devices())
    raise DeviceError(f"no device is named {name!r}; this process has: {known}")


def as_device(value: Device | str | None) -> Device:
    """A device, its name, or None for the CPU."""
    return CPU if value is None else device(value)


def clear_caches() -> None:
    """Give pooled memory, cached calls and their kernels back, on every device.

    Tensors, programs and sessions stay valid, and other threads may go on running. Later calls plan
    again. The disk cache is left alone.
    """
    memo.clear_all()
    cache.clear_all()
    with _lock:
        gpus = [found for each in _searches.values() for found in each.found]
    for each in (*gpus, CPU):  # The CPU comes last, since it trims the heap.
        each.clear_caches()


def set_num_threads(n: int) -> None:
    """Use up to `n` threads, the calling one included. Results do not depend on it."""
    CPU.set_num_threads(n)


def get_num_threads() -> int:
    return CPU.get_num_threads()
