"""ResNet-50 for inference, written once for strida and PyTorch. Its batch norms are folded."""

from collections.abc import Callable
from typing import Any

import numpy as np

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # The width of a bottleneck, and their number.
CLASSES = 1000


class ResNet50:
    """It draws seeded weights in its first call."""

    def __init__(self, conv: Callable, relu: Callable, max_pool: Callable, adopt: Callable) -> None:
        """`adopt` makes a tensor on the device from a NumPy array."""
        self.conv, self.relu, self.max_pool, self.adopt = conv, relu, max_pool, adopt
        self.weights: dict[tuple, list[Any]] = {}

    def __call__(self, x: Any) -> Any:
        x = self.max_pool(self.relu(self._layer((0,), x, 64, 7, 2)), 3, stride=2, padding=1)
        for width, count in STAGES:
            for block in range(count):
                x = self._bottleneck(x, width, block)
        return self._layer((1,), x.mean((2, 3))[:, :, None, None], CLASSES, 1)

    def _bottleneck(self, x: Any, width: int, block: int) -> Any:
        stride = 2 if block == 0 and width > STAGES[0][0] else 1
        y = self.relu(self._layer((width, block, 1), x, width, 1))
        y = self.relu(self._layer((width, block, 2), y, width, 3, stride))
        skip = self._layer((width, block, 3), x, 4 * width, 1, stride) if block == 0 else x
        return self.relu(self._layer((width, block, 4), y, 4 * width, 1) + skip)

    def _layer(self, seed: tuple, x: Any, outputs: int, window: int, stride: int = 1) -> Any:
        if seed not in self.weights:
            rng, shape = np.random.default_rng(seed), (outputs, x.shape[1], window, window)
            w = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
            self.weights[seed] = [self.adopt(w), self.adopt(rng.random(outputs, np.float32) / 10)]
        return self.conv(x, *self.weights[seed], stride=stride, padding=window // 2)
