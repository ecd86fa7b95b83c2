"""The libraries that strida is compared with. None is imported until it is asked for.

A peer of the forward suite has `forward(case, x, threads)`. It returns a call that reads the
memory of `x` and gives an N, C, ... result in the same memory order.
"""

import importlib
import os
import sys
from types import ModuleType

TITLES = {
    "torch": "PyTorch",
    "compile": "compile",
    "onnxruntime": "ORT",
    "openvino": "OpenVINO",
    "opencv": "OpenCV",
    "jax": "JAX",
}


class MissingPeer(Exception):
    """A peer was asked for and is not installed."""


def load(name: str) -> ModuleType:
    switch_telemetry_off()
    try:
        return importlib.import_module(f"benchmarks.peers.with_{name}")
    except ModuleNotFoundError as error:
        raise MissingPeer(
            f"the peer {name!r} needs {error.name}; install the extra `bench` or set --peers"
        ) from error


def switch_telemetry_off() -> None:
    """Both libraries may report as they are imported, so this has to come first."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO uses a stub when this import fails. Its own opt-out would edit the user's settings.
    sys.modules["openvino_telemetry"] = None
