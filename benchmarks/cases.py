"""The pooling layers of well-known networks."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from benchmarks.arrays import aligned_empty, noise
from benchmarks.options import Options

ORDERS = ("channels-first", "channels-last")

# Twice a large server's last-level cache: such an input comes from memory on every call.
LARGE_BYTES = 96 * 2**20


@dataclass(frozen=True)
class Layer:
    """Averages count their padding, as in these networks. "global" is the mean of each plane."""

    network: str
    op: Literal["max", "avg", "global"]
    shape: tuple[int, ...]  # channels, then the pooled axes
    window: int = 0
    stride: int = 0
    padding: int = 0

    @property
    def name(self) -> str:
        op = "global-avg" if self.op == "global" else f"{self.op}{self.window}s{self.stride}"
        padding = f"p{self.padding}" if self.padding else ""
        return f"{self.network} {op}{padding} {'x'.join(map(str, self.shape))}"

    @property
    def rank(self) -> int:
        return len(self.shape) - 1

    def pooled_size(self, size: int) -> int:
        if self.op == "global":
            return 1
        return (size + 2 * self.padding - self.window) // self.stride + 1


RESNET_STEM = Layer("ResNet", "max", (64, 112, 112), 3, 2, 1)
DENSENET_TRANSITION = Layer("DenseNet", "avg", (128, 56, 56), 2, 2)

LAYERS = (
    RESNET_STEM,
    Layer("ResNet", "global", (2048, 7, 7)),
    Layer("VGG", "max", (64, 224, 224), 2, 2),
    Layer("VGG", "max", (256, 56, 56), 2, 2),
    Layer("VGG", "max", (512, 14, 14), 2, 2),
    Layer("AlexNet", "max", (64, 55, 55), 3, 2),
    Layer("AlexNet", "max", (256, 13, 13), 3, 2),
    Layer("Inception", "max", (192, 28, 28), 3, 1, 1),
    Layer("Inception", "max", (832, 7, 7), 3, 1, 1),
    Layer("Inception", "avg", (288, 35, 35), 3, 1, 1),
    DENSENET_TRANSITION,
    Layer("DenseNet", "avg", (512, 14, 14), 2, 2),
    Layer("YOLO", "max", (512, 20, 20), 5, 1, 2),
    Layer("YOLO", "max", (512, 20, 20), 13, 1, 6),
    Layer("U-Net", "max", (32, 32, 64, 64), 2, 2),
    Layer("Audio", "max", (128, 4000), 4, 4),
)


@dataclass(frozen=True)
class Case:
    """A layer at one batch size. Its arrays are indexed N, C, ... in either memory order."""

    layer: Layer
    batch: int
    order: str

    @property
    def name(self) -> str:
        return f"{self.layer.name} n{self.batch} {self.order}"

    @property
    def channels_last(self) -> bool:
        return self.order == "channels-last"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.layer.shape)

    @property
    def output_shape(self) -> tuple[int, ...]:
        channels, *sizes = self.layer.shape
        return (self.batch, channels, *map(self.layer.pooled_size, sizes))

    @property
    def input_bytes(self) -> int:
        return 4 * math.prod(self.input_shape)

    @property
    def output_bytes(self) -> int:
        return 4 * math.prod(self.output_shape)

    @property
    def groups(self) -> list[str]:
        """The lines of the summary that this case counts towards."""
        large = self.layer.stride == 2 and self.input_bytes >= LARGE_BYTES
        return [self.order, "large stride-2"] if large else [self.order]

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], *shape[2:], shape[1]) if self.channels_last else shape

    def stored(self, array: np.ndarray) -> np.ndarray:
        """The view of an N, C, ... array whose axes are in memory order."""
        return np.moveaxis(array, 1, -1) if self.channels_last else array

    def logical(self, buffer: np.ndarray) -> np.ndarray:
        """The inverse of `stored`."""
        return np.moveaxis(buffer, -1, 1) if self.channels_last else buffer

    def make_input(self) -> np.ndarray:
        return self.logical(noise(self.stored_shape(self.input_shape)))

    def make_output_gradient(self) -> np.ndarray:
        return self.logical(noise(self.stored_shape(self.output_shape)))

    def make_output(self) -> np.ndarray:
        """A buffer for a peer to write into; NaN, so that anything unwritten fails the check."""
        buffer = aligned_empty(self.stored_shape(self.output_shape))
        buffer.fill(np.nan)
        return self.logical(buffer)


def selected_cases(options: Options) -> list[Case]:
    cases = [
        Case(layer, batch, order)
        for layer in LAYERS
        for batch in options.batches
        for order in ORDERS
    ]
    return [case for case in cases if options.selects(case.name)]
