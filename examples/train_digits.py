"""Train a small convolutional network on scikit-learn's handwritten digits.

Usage: python examples/train_digits.py
It writes out/digits.safetensors.
"""

import time
from pathlib import Path

import numpy as np
from rich.progress import Progress, TextColumn
from sklearn.datasets import load_digits

import strida as sd

EPOCHS, BATCH, TEST_PICTURES = 20, 64, 389
SHAPES = {"conv1": (32, 1, 3, 3), "conv2": (64, 32, 3, 3), "head": (10, 64 * 2 * 2)}
OPTIMISER = sd.optim.AdamW(lr=3e-3)


def network(params, x, seed=0, training=False):
    for layer in ("conv1", "conv2"):
        x = sd.max_pool(sd.nn.relu(sd.nn.conv(x, *params[layer], padding=1)), 2)
    x = sd.nn.dropout(x.reshape(len(x), -1), 0.25, seed=seed, training=training)
    return sd.nn.linear(x, *params["head"])


@sd.jit
def train_step(params, state, x, labels):
    def loss(params):
        return sd.nn.cross_entropy(network(params, x, state["step"], training=True), labels)

    value, grads = sd.value_and_grad(loss)(params)
    return value, *OPTIMISER.update(params, grads, state)


def main() -> None:
    digits, rng = load_digits(), np.random.default_rng(0)
    pictures, labels = np.float32(digits.images[:, None] / 16), digits.target
    test, train = np.split(rng.permutation(len(labels)), [TEST_PICTURES])
    params = {
        name: (sd.nn.kaiming_normal(shape, seed=n), sd.zeros(shape[0], dtype=sd.float32))
        for n, (name, shape) in enumerate(SHAPES.items())
    }
    state, start = OPTIMISER.init(params), time.perf_counter()
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[loss]}")) as progress:
        task = progress.add_task("Training on digits", total=EPOCHS * len(train), loss="compiling")
        for _ in range(EPOCHS):
            for batch in rng.permutation(train).reshape(-1, BATCH):
                loss, params, state = train_step(params, state, pictures[batch], labels[batch])
                progress.update(task, advance=BATCH, loss=f"loss {loss:.3f}")
    seconds = time.perf_counter() - start

    guesses = np.asarray(sd.jit(network)(params, pictures[test])).argmax(1)
    Path("out").mkdir(exist_ok=True)
    sd.save_checkpoint("out/digits.safetensors", {"params": params, "state": state})
    print(f"{np.mean(guesses == labels[test]):.1%} of {len(test)} unseen digits are right,")
    print(f"after {int(state['step'])} steps in {seconds:.1f} s. Wrote out/digits.safetensors")


if __name__ == "__main__":
    main()
