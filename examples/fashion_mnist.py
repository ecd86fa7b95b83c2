"""Train a network with batch norm on Fashion-MNIST, and resume after an interruption.

Usage: python examples/fashion_mnist.py [--epochs N] [--data FOLDER]
The data set is Zalando Research's (MIT licence): apt install dataset-fashion-mnist
After each epoch it writes out/fashion_mnist.safetensors. Delete that to start again.
"""

import argparse
import gzip
import itertools
import math
import sys
from pathlib import Path

import numpy as np
from rich.progress import track

import strida as sd

DATA = Path("/usr/share/datasets/fashion-mnist")
CHECKPOINT = Path("out/fashion_mnist.safetensors")
BATCH, CHANNELS, HIDDEN = 100, (1, 32, 64), 128
OPTIMISER = sd.optim.AdamW(lr=3e-3)


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The pictures, scaled to between 0 and 1, and their labels. `part` is "train" or "t10k"."""

    def numbers(name: str, header: int) -> np.ndarray:
        if not (path := folder / f"{part}-{name}-ubyte.gz").is_file():
            sys.exit(f"{path} is missing; run `apt install dataset-fashion-mnist`, or give --data")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return numbers("images-idx3", 16).reshape(-1, 1, 28, 28) / np.float32(255), numbers(
        "labels-idx1", 8
    )


def untrained() -> dict:
    def filled(count, *values):
        return tuple(sd.full(count, value, dtype=sd.float32) for value in values)

    def linear(outputs, inputs):
        return sd.nn.kaiming_normal((outputs, inputs), seed=outputs), *filled(outputs, 0)

    blocks = [
        (sd.nn.kaiming_normal((outputs, inputs, 3, 3), seed=outputs), *filled(outputs, 1, 0))
        for inputs, outputs in itertools.pairwise(CHANNELS)
    ]
    params = {
        "blocks": blocks,
        "hidden": linear(HIDDEN, CHANNELS[-1] * 7 * 7),
        "head": linear(10, HIDDEN),
    }
    statistics = [filled(count, 0, 1) for count in CHANNELS[1:]]
    return {"params": params, "statistics": statistics, "optimiser": OPTIMISER.init(params)}


def network(params, statistics, x, seed=0, training=False):
    """The logits, and the running statistics for the next call."""
    moved = []
    for (w, scale, shift), running in zip(params["blocks"], statistics, strict=True):
        x = sd.nn.conv(x, w, padding=1)
        x, running = sd.nn.batch_norm(x, *running, scale, shift, training=training)
        x = sd.max_pool(sd.nn.relu(x), 2)
        moved.append(running)
    x = sd.nn.dropout(x.reshape(len(x), -1), 0.25, seed=seed, training=training)
    return sd.nn.linear(sd.nn.relu(sd.nn.linear(x, *params["hidden"])), *params["head"]), moved


@sd.jit
def train_step(run, x, labels, lr):
    def loss(params):
        logits, moved = network(params, run["statistics"], x, run["optimiser"]["step"], True)
        return sd.nn.cross_entropy(logits, labels), moved

    grads, statistics = sd.grad(loss, has_aux=True)(run["params"])
    params, state = OPTIMISER.update(run["params"], grads, run["optimiser"], lr)
    return {"params": params, "statistics": statistics, "optimiser": state}


@sd.jit
def count_right(run, x, labels):
    return sd.sum(sd.argmax(network(run["params"], run["statistics"], x)[0], axis=1) == labels)


def main(epochs: int, folder: Path) -> None:
    (pictures, labels), test = read(folder, "train"), read(folder, "t10k")
    run, steps = untrained(), len(labels) // BATCH
    if CHECKPOINT.exists():
        run = sd.load_checkpoint(CHECKPOINT, like=run)
        print(f"Resuming from {CHECKPOINT}")
    CHECKPOINT.parent.mkdir(exist_ok=True)
    for epoch in range(int(run["optimiser"]["step"]) // steps, epochs):
        batches = np.random.default_rng(epoch).permutation(len(labels)).reshape(steps, BATCH)
        for n, batch in enumerate(track(batches, f"Epoch {epoch + 1} of {epochs}"), epoch * steps):
            lr = OPTIMISER.lr * (1 + math.cos(math.pi * n / (epochs * steps))) / 2
            run = train_step(run, pictures[batch], labels[batch], lr)
        sd.save_checkpoint(CHECKPOINT, run)
    batches = zip(*(np.split(array, len(array) // BATCH) for array in test), strict=True)
    right = sum(int(count_right(run, *batch)) for batch in batches)
    print(f"Test accuracy: {right / len(test[1]):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", type=Path, default=DATA, metavar="FOLDER")
    arguments = parser.parse_args()
    main(arguments.epochs, arguments.data)
