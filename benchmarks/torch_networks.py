"""Networks as PyTorch modules, each with the shape of its input."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *normed(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *normed(outputs, outputs, 3)
        )
        self.skip = nn.Sequential(*(normed(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.body(x) + self.skip(x))


def normed(inputs: int, outputs: int, window: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def head(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


def resnet18() -> nn.Module:
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = [*normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head(512, 1000))


def pooling_network() -> nn.Module:
    """Pooling mixes the pixels, and 1x1 convolutions the channels."""
    layers = []
    for inputs, outputs in ((3, 32), (32, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 1), nn.ReLU(inplace=True)]
        layers += [nn.MaxPool2d(5, 1, 2), nn.AvgPool2d(3, 1, 1), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*layers, *head(64, 10))


NETWORKS = {
    "Mostly pooling, 16x3x96x96": (pooling_network, (16, 3, 96, 96)),
    "ResNet-18, 16x3x224x224": (resnet18, (16, 3, 224, 224)),
}


class UNet(nn.Module):
    """For images or volumes, with two convolutions at each of its sizes."""

    def __init__(self, rank: int, widths: tuple[int, ...], inputs: int, classes: int) -> None:
        super().__init__()
        names = ("Conv{}d", "BatchNorm{}d", "ConvTranspose{}d", "MaxPool{}d")
        conv, norm, transposed, pool = (getattr(nn, name.format(rank)) for name in names)

        def block(before: int, after: int) -> nn.Module:
            layers = []
            for width in (before, after):
                layers += [conv(width, after, 3, padding=1, bias=False), norm(after), nn.ReLU(True)]
            return nn.Sequential(*layers)

        rising = widths[-2::-1]
        self.down, self.pool = nn.ModuleList(map(block, (inputs, *widths), widths)), pool(2)
        self.grow = nn.ModuleList(transposed(2 * width, width, 2, 2) for width in rising)
        self.up = nn.ModuleList(block(2 * width, width) for width in rising)
        self.head = conv(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)
