"""Unchanged PyTorch models to train and run, each with a batch and an ordinary loop."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.torch_networks import UNet, resnet18

VOCABULARY = 30522


class Task(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of a batch. With two axes it holds tokens.
    classes: int
    labels_each_pixel: bool = False

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(1)
        is_text = len(self.shape) == 2
        x = torch.randint(VOCABULARY, self.shape) if is_text else torch.randn(self.shape)
        pixels = self.shape[2:] if self.labels_each_pixel else ()
        return x, torch.randint(self.classes, (len(x), *pixels))

    @property
    def formats(self) -> list[torch.memory_format]:
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(self.shape))
        return [torch.contiguous_format, *([last] if last else [])]


class Logits(nn.Module):
    """A model of `transformers` with random weights, as a function from one tensor to another."""

    def __init__(self, family: str, head: str, **options: object) -> None:
        import transformers

        super().__init__()
        config = getattr(transformers, f"{family}Config")(**options)
        self.model = getattr(transformers, f"{family}For{head}Classification")(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def mobilenet() -> nn.Module:
    # Its default spread makes the activations vanish unless the norms follow the batch.
    return Logits("MobileNetV2", "Image", num_labels=1000, tf_padding=False, initializer_range=0.2)


def small_vit() -> nn.Module:
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    return Logits("ViT", "Image", num_labels=1000, **sizes)


TASKS = {
    "ResNet-18": Task(resnet18, (16, 3, 224, 224), 1000),
    "U-Net": Task(lambda: UNet(2, (32, 64, 128, 256), 3, 4), (4, 3, 128, 128), 4, True),
    "3-D U-Net": Task(lambda: UNet(3, (16, 32, 64), 1, 4), (2, 1, 48, 48, 48), 4, True),
    "MobileNetV2": Task(mobilenet, (8, 3, 224, 224), 1000),
    "ViT-S": Task(small_vit, (4, 3, 224, 224), 1000),
    "DistilBERT": Task(lambda: Logits("DistilBert", "Sequence"), (8, 128), 2),
}


class Trainer:
    """One model under one back end of `torch.compile`, or under none."""

    def __init__(
        self, task: Task, backend: str | None, order: torch.memory_format, **options: object
    ) -> None:
        torch.manual_seed(0)
        self.model = task.build().to(memory_format=order)
        x, self.labels = task.batch()
        self.x = x.contiguous(memory_format=order)
        self.run = torch.compile(self.model, backend=backend, **options) if backend else self.model
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=1e-4, momentum=0.9)

    def step(self) -> torch.Tensor:
        self.model.train()
        self.optimiser.zero_grad()
        loss = nn.functional.cross_entropy(self.run(self.x), self.labels)
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    @torch.no_grad()
    def infer(self) -> torch.Tensor:
        self.model.eval()
        return self.run(self.x)
