"""The devices that this process can use."""

from typing import Any

from strida.backends.cpu.device import CpuDevice
from strida.core.device import Device
from strida.core.errors import DeviceError

__all__ = ["device", "devices", "get_num_threads", "set_num_threads"]

CPU = CpuDevice()


def devices() -> list[Device]:
    return [CPU]


def device(name: str) -> Device:
    for found in devices():
        if found.name == name:
            return found
    known = ", ".join(found.name for found in devices())
    raise DeviceError(f"no device is named {name!r}; this process has: {known}")


def as_device(value: Any) -> Device:
    """A device, its name, or None for the CPU."""
    return CPU if value is None or value is CPU else device(value)


def set_num_threads(n: int) -> None:
    """Use up to `n` threads, the calling one included. Results do not depend on it."""
    CPU.set_num_threads(n)


def get_num_threads() -> int:
    return CPU.get_num_threads()
