"""The same training step in strida and in PyTorch, from the same weights. The tests use it too.

A network is written once, in the operations of a `Layers`, which draws weights as they are needed.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LR, MOMENTUM, WEIGHT_DECAY = 0.01, 0.9, 1e-4


def small_vgg(layers, x):
    for channels in (32, 64, 128):
        for _ in range(2):
            x = layers.relu(layers.conv(x, channels, 3, has_bias=True))
        x = layers.max_pool(x, 2, 2, 0)
    return layers.linear(layers.relu(layers.linear(x.reshape(len(x), -1), 256)), 10)


def resnet18(layers, x):
    def normed(x, channels, window, stride=1):
        return layers.batch_norm(layers.conv(x, channels, window, stride))

    x = layers.max_pool(layers.relu(normed(x, 64, 7, 2)), 3, 2, 1)
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if channels == x.shape[1] else 2
        y = normed(layers.relu(normed(x, channels, 3, stride)), channels, 3)
        x = layers.relu(y + (x if stride == 1 else normed(x, channels, 1, stride)))
    return layers.linear(x.mean((2, 3)), 1000)


def small_mobilenet(layers, x):
    def normed(x, *arguments, **options):
        return layers.relu(layers.batch_norm(layers.conv(x, *arguments, **options)))

    x = normed(x, 32, 3, 2)
    for channels, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)):
        x = normed(normed(x, x.shape[1], 3, stride, groups=x.shape[1]), channels, 1)
    return layers.linear(x.mean((2, 3)), 10)


class Task(NamedTuple):
    network: Callable
    shape: tuple[int, ...]
    dtype: str = "float32"

    def batch(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        return rng.standard_normal(self.shape, self.dtype), rng.integers(0, 10, self.shape[0])


TASKS = {
    "Small VGG, 64x3x32x32": Task(small_vgg, (64, 3, 32, 32)),
    "ResNet-18, 16x3x224x224": Task(resnet18, (16, 3, 224, 224)),
    "Small MobileNet, 32x3x128x128": Task(small_mobilenet, (32, 3, 128, 128)),
}


class Layers:
    """One pass through a network. The two lists are filled on the first, and read on later ones."""

    def __init__(self, weights: list, statistics: list, adopt: Callable) -> None:
        self.weights, self.statistics, self.adopt = weights, statistics, adopt
        self.weights_used = self.statistics_used = 0

    def weight(self, *shape: int, value: float | None = None):
        if self.weights_used == len(self.weights):
            random = np.random.default_rng(self.weights_used).standard_normal(shape, np.float32)
            scale = np.float32(np.prod(shape[1:]) ** -0.5)
            self.weights.append(
                self.adopt(random * scale if value is None else np.full(shape, value))
            )
        self.weights_used += 1
        return self.weights[self.weights_used - 1]

    def conv(self, x, channels, window, stride=1, groups=1, has_bias=False):
        w = self.weight(channels, x.shape[1] // groups, window, window)
        bias = self.weight(channels, value=0) if has_bias else None
        return self.convolve(x, w, bias, stride=stride, padding=window // 2, groups=groups)

    def linear(self, x, outputs):
        return self.multiply(x, self.weight(outputs, x.shape[1]), self.weight(outputs, value=0))

    def batch_norm(self, x):
        position, self.statistics_used = self.statistics_used, self.statistics_used + 1
        if position == len(self.statistics):
            self.statistics.append(tuple(self.adopt(np.full(x.shape[1], n)) for n in (0, 1)))
        scale, shift = (self.weight(x.shape[1], value=n) for n in (1, 0))
        y, self.statistics[position] = self.normalise(x, *self.statistics[position], scale, shift)
        return y


class InStrida:
    def __init__(self, task: Task, threads: int | None = None) -> None:
        import strida as sd

        class Own(Layers):
            relu, convolve, multiply = map(staticmethod, (sd.nn.relu, sd.nn.conv, sd.nn.linear))
            normalise = staticmethod(functools.partial(sd.nn.batch_norm, training=True))

            def max_pool(self, x, window, stride, padding):
                return sd.max_pool(x, window, stride=stride, padding=padding)

        def loss(weights, statistics, x, labels):
            layers = Own(weights, list(statistics), None)
            return sd.nn.cross_entropy(task.network(layers, x), labels), layers.statistics

        def step(weights, statistics, state, x, labels):
            both = sd.value_and_grad(loss, has_aux=True)
            (value, statistics), grads = both(weights, statistics, x, labels)
            weights, state = optimiser.update(weights, grads, state)
            return value, weights, statistics, state

        if threads:
            sd.set_num_threads(threads)
        first = Own([], [], lambda array: sd.asarray(array.astype(task.dtype, copy=False)))
        task.network(first, sd.Graph().input("x", task.shape, task.dtype))
        optimiser, self.loss, self.step = (
            sd.optim.SGD(LR, MOMENTUM, WEIGHT_DECAY),
            loss,
            sd.jit(step),
        )
        statistics = [
            (sd.zeros(m.shape, dtype=m.dtype), sd.ones(m.shape, dtype=m.dtype))
            for m, _ in first.statistics
        ]
        self.state = [first.weights, statistics, optimiser.init(first.weights)]

    def __call__(self, x: np.ndarray, labels: np.ndarray) -> float:
        value, *self.state = self.step(*self.state, x, labels)
        return float(value)


class InPyTorch:
    def __init__(self, task: Task, threads: int | None = None, channels_last: bool = False) -> None:
        import torch
        from torch.nn import functional

        class Own(Layers):
            relu, convolve = staticmethod(torch.relu_), staticmethod(functional.conv2d)
            multiply, max_pool = map(staticmethod, (functional.linear, functional.max_pool2d))

            def normalise(self, x, mean, var, scale, shift):
                return functional.batch_norm(x, mean, var, scale, shift, training=True), (mean, var)

        def adopt(array: np.ndarray) -> torch.Tensor:
            tensor = torch.from_numpy(array.astype(task.dtype, copy=False))
            is_arranged = channels_last and tensor.ndim == 4
            return tensor.contiguous(memory_format=torch.channels_last) if is_arranged else tensor

        def loss(x: np.ndarray, labels: np.ndarray) -> torch.Tensor:
            logits = task.network(Own(self.weights, self.statistics, adopt), adopt(x))
            return functional.cross_entropy(logits, torch.from_numpy(labels))

        if threads:
            torch.set_num_threads(threads)
        self.loss, self.weights, self.statistics = loss, [], []
        task.network(Own(self.weights, [], adopt), adopt(task.batch()[0][:2]))
        weights = [w.requires_grad_() for w in self.weights]
        self.optimiser = torch.optim.SGD(weights, LR, MOMENTUM, weight_decay=WEIGHT_DECAY)

    def __call__(self, x: np.ndarray, labels: np.ndarray) -> float:
        self.optimiser.zero_grad()
        (loss := self.loss(x, labels)).backward()
        self.optimiser.step()
        return loss.item()


TRAINERS = {
    "strida": InStrida,
    "PyTorch": InPyTorch,
    "channels-last": functools.partial(InPyTorch, channels_last=True),
}
