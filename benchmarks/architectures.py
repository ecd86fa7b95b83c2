"""Recent vision networks in PyTorch, with seeded random weights. `export_models.py` writes them.

Two of them need `transformers`, which only the exporter's environment has.
"""

import torch
from torch import Tensor, nn

CLASSES = 1000


def conv(inputs, outputs, side=1, stride=1, groups=1, activation=nn.SiLU) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, side, stride, side // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs, eps=1e-3),
        activation(),
    )


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class SqueezeExcitation(nn.Sequential):
    def __init__(self, channels: int, squeezed: int, activation: type, gate: type) -> None:
        down, up = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), down, activation(), up, gate())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


def inverted_residual(inputs, expanded, outputs, side, stride, activation, excitation) -> nn.Module:
    layers = [conv(inputs, expanded, activation=activation)] if expanded != inputs else []
    layers.append(conv(expanded, expanded, side, stride, expanded, activation))
    layers += [excitation] if excitation else []
    layers.append(conv(expanded, outputs, activation=nn.Identity))
    return (Residual if stride == 1 and inputs == outputs else nn.Sequential)(*layers)


# Window, expanded and output channels, stride, excitation, activation.
MOBILENET_V3_LARGE = (
    (3, 16, 16, 1, False, nn.ReLU),
    (3, 64, 24, 2, False, nn.ReLU),
    (3, 72, 24, 1, False, nn.ReLU),
    (5, 72, 40, 2, True, nn.ReLU),
    (5, 120, 40, 1, True, nn.ReLU),
    (5, 120, 40, 1, True, nn.ReLU),
    (3, 240, 80, 2, False, nn.Hardswish),
    (3, 200, 80, 1, False, nn.Hardswish),
    (3, 184, 80, 1, False, nn.Hardswish),
    (3, 184, 80, 1, False, nn.Hardswish),
    (3, 480, 112, 1, True, nn.Hardswish),
    (3, 672, 112, 1, True, nn.Hardswish),
    (5, 672, 160, 2, True, nn.Hardswish),
    (5, 960, 160, 1, True, nn.Hardswish),
    (5, 960, 160, 1, True, nn.Hardswish),
)


def mobilenet_v3() -> nn.Module:
    layers, inputs = [conv(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for side, expanded, outputs, stride, excites, activation in MOBILENET_V3_LARGE:
        squeezed = -(-expanded // 32) * 8  # A quarter, rounded up to a multiple of 8.
        gate = SqueezeExcitation(expanded, squeezed, nn.ReLU, nn.Hardsigmoid) if excites else None
        layers.append(inverted_residual(inputs, expanded, outputs, side, stride, activation, gate))
        inputs = outputs
    layers += [conv(inputs, 960, activation=nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, CLASSES))


# Window, expansion, output channels, first stride, blocks.
EFFICIENTNET_B0 = (
    (3, 1, 16, 1, 1),
    (3, 6, 24, 2, 2),
    (5, 6, 40, 2, 2),
    (3, 6, 80, 2, 3),
    (5, 6, 112, 1, 3),
    (5, 6, 192, 2, 4),
    (3, 6, 320, 1, 1),
)


def efficientnet_b0() -> nn.Module:
    layers, inputs = [conv(3, 32, 3, 2)], 32
    for side, expansion, outputs, first_stride, blocks in EFFICIENTNET_B0:
        for stride in [first_stride] + [1] * (blocks - 1):
            expanded = inputs * expansion
            gate = SqueezeExcitation(expanded, inputs // 4, nn.SiLU, nn.Sigmoid)
            layers.append(inverted_residual(inputs, expanded, outputs, side, stride, nn.SiLU, gate))
            inputs = outputs
    layers += [conv(inputs, 1280), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(1280, CLASSES))


class CrossStage(nn.Module):
    """YOLOv8's C2f: half of the channels pass through bottlenecks, and every stage is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, kind=nn.Sequential) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = conv(inputs, outputs), conv((2 + depth) * half, outputs)
        self.bottlenecks = nn.ModuleList(
            kind(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.first(x)
        stages = list(y.split(self.first[0].out_channels // 2, 1))
        for bottleneck in self.bottlenecks:
            stages.append(bottleneck(stages[-1]))
        return self.last(torch.cat(stages, 1))


class PyramidPooling(nn.Module):
    """YOLOv8's SPPF: windows of 5, 9 and 13, as three poolings of 5 in a row."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.last = conv(channels, channels // 2), conv(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        stages = [self.first(x)]
        for _ in range(3):
            stages.append(nn.functional.max_pool2d(stages[-1], 5, 1, 2))
        return self.last(torch.cat(stages, 1))


class DetectionHead(nn.Module):
    """For each anchor, a box (centre and size, in pixels) and a score for each class."""

    BINS, CLASSES, STRIDES = 16, 80, (8, 16, 32)

    def __init__(self, channels: tuple[int, ...], side: int) -> None:
        super().__init__()
        self.boxes = nn.ModuleList(self.branch(n, 4 * self.BINS) for n in channels)
        self.scores = nn.ModuleList(self.branch(n, self.CLASSES) for n in channels)
        cells = [
            (x + 0.5, y + 0.5, stride)
            for stride in self.STRIDES
            for y in range(side // stride)
            for x in range(side // stride)
        ]
        self.anchors, self.strides = torch.tensor(cells).T[None].split([2, 1], 1)
        self.bins = torch.arange(float(self.BINS)).view(1, -1, 1, 1)

    @staticmethod
    def branch(inputs: int, width: int) -> nn.Module:
        return nn.Sequential(
            conv(inputs, width, 3), conv(width, width, 3), nn.Conv2d(width, width, 1)
        )

    def forward(self, *levels: Tensor) -> Tensor:
        boxes, scores = (
            torch.cat([f(x).flatten(2) for f, x in zip(branches, levels, strict=True)], 2)
            for branches in (self.boxes, self.scores)
        )
        # The distance to each of a box's sides is the mean of a distribution over the bins.
        odds = boxes.unflatten(1, (4, self.BINS)).transpose(1, 2).softmax(1)
        before, after = nn.functional.conv2d(odds, self.bins).flatten(1, 2).split(2, 1)
        low, high = self.anchors - before, self.anchors + after
        decoded = torch.cat([(low + high) / 2, high - low], 1) * self.strides
        return torch.cat([decoded, scores.sigmoid()], 1)


class Yolo(nn.Module):
    """The architecture of YOLOv8n, up to non-maximum suppression."""

    SIDE = 640

    def __init__(self) -> None:
        super().__init__()

        def stage(channels: int, depth: int) -> list[nn.Module]:
            down = conv(channels // 2, channels, 3, 2)
            return [down, CrossStage(channels, channels, depth, Residual)]

        self.to_p3 = nn.Sequential(conv(3, 16, 3, 2), *stage(32, 1), *stage(64, 2))
        self.to_p4 = nn.Sequential(*stage(128, 2))
        self.to_p5 = nn.Sequential(*stage(256, 1), PyramidPooling(256))
        self.upsample = nn.Upsample(scale_factor=2)
        self.top_down_p4, self.top_down_p3 = CrossStage(384, 128), CrossStage(192, 64)
        self.halve_p3, self.halve_p4 = conv(64, 64, 3, 2), conv(128, 128, 3, 2)
        self.bottom_up_p4, self.bottom_up_p5 = CrossStage(192, 128), CrossStage(384, 256)
        self.head = DetectionHead((64, 128, 256), self.SIDE)

    def forward(self, x: Tensor) -> Tensor:
        p3 = self.to_p3(x)
        p4 = self.to_p4(p3)
        p5 = self.to_p5(p4)
        p4 = self.top_down_p4(torch.cat([self.upsample(p5), p4], 1))
        p3 = self.top_down_p3(torch.cat([self.upsample(p4), p3], 1))
        p4 = self.bottom_up_p4(torch.cat([self.halve_p3(p3), p4], 1))
        p5 = self.bottom_up_p5(torch.cat([self.halve_p4(p4), p5], 1))
        return self.head(p3, p4, p5)


def convnext_t() -> nn.Module:
    from transformers import ConvNextConfig, ConvNextForImageClassification

    # The default layer scale, 1e-6, would hide every block from a check of the result.
    config = ConvNextConfig(num_labels=CLASSES, layer_scale_init_value=0.5)
    return ConvNextForImageClassification(config)


def swin_t() -> nn.Module:
    from transformers import SwinConfig, SwinForImageClassification

    return SwinForImageClassification(SwinConfig(num_labels=CLASSES))


# Each with the side of its picture.
ARCHITECTURES = {
    "mobilenet-v3": (mobilenet_v3, 224),
    "efficientnet-b0": (efficientnet_b0, 224),
    "convnext-t": (convnext_t, 224),
    "swin-t": (swin_t, 224),
    "yolo": (Yolo, Yolo.SIDE),
}


@torch.no_grad()
def with_random_weights(name: str) -> tuple[nn.Module, Tensor]:
    """The network, ready for inference, and an input for it."""
    torch.manual_seed(0)
    build, side = ARCHITECTURES[name]
    network = build()
    # Biases and scales start as all zeros or all ones, which an engine could optimise away.
    for parameter in network.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.1 * torch.randn_like(parameter)
    # Statistics taken from real activations keep those near 1 at every depth.
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight *= 0.5  # At full gain a random network amplifies rounding errors.
    pictures = torch.randn(2, 3, side, side)
    network.train()(pictures)
    return network.eval(), pictures[:1]
