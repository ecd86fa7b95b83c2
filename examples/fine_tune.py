"""Fine-tune an ONNX classifier to read handwritten digits, and save it as ONNX again.

Usage: python examples/fine_tune.py [MODEL.onnx]    (default: ResNet-18, as in classify_photo.py)
The model must take pictures of N, 3, H, W, and give logits. It writes out/digits.onnx.
"""

import sys
from pathlib import Path

import numpy as np
from classify_photo import export
from rich.progress import track
from sklearn.datasets import load_digits

import strida as sd

STEPS, BATCH, TEST_BATCHES, SIDE = 100, 16, 25, 64
OPTIMISER = sd.optim.AdamW(lr=3e-4)


def main(path: Path) -> None:
    model = sd.onnx.load(path, any_batch=True).replace_head(10)
    name, _, shape, _ = model.inputs[0]
    size = [extent if isinstance(extent, int) else SIDE for extent in shape[2:]]

    @sd.jit
    def logits(params, digits):
        pictures = sd.nn.resize(digits[:, None] / 8 - 1, size, mode="linear")
        return model.apply(params, {name: sd.repeat(pictures, 3, axis=1)})[0]

    @sd.jit
    def train_step(params, state, digits, labels, lr):
        grads = sd.grad(lambda params: sd.nn.cross_entropy(logits(params, digits), labels))(params)
        return OPTIMISER.update(params, grads, state, lr)

    data, rng = load_digits(), np.random.default_rng(0)
    digits, labels = np.float32(data.images), data.target
    test, train = np.split(rng.permutation(len(labels)), [TEST_BATCHES * BATCH])
    params, state = model.params, OPTIMISER.init(model.params)
    for step in track(range(STEPS), "Fine-tuning"):
        batch, lr = rng.choice(train, BATCH), OPTIMISER.lr * (1 - step / STEPS)
        params, state = train_step(params, state, digits[batch], labels[batch], lr)

    guesses = sd.concat([logits(params, digits[batch]) for batch in test.reshape(-1, BATCH)])
    are_right = np.asarray(guesses).argmax(1) == labels[test]
    print(f"{are_right.mean():.1%} of {len(test)} unseen digits are right")
    Path("out").mkdir(exist_ok=True)
    model.save("out/digits.onnx", params)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        export(Path("out/resnet18.onnx"), SIDE)
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/resnet18.onnx"))
