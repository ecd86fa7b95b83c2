import gzip
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import strida as sd


@pytest.fixture
def run(pytestconfig, tmp_path):
    def printed(name, *arguments):
        script = pytestconfig.rootpath / "examples" / f"{name}.py"
        return subprocess.check_output(
            [sys.executable, script, *arguments], cwd=tmp_path, text=True
        )

    return printed


def accuracy(printed):
    return float(re.search(r"(\d+\.\d)%", printed)[1])


@pytest.mark.slow
def test_train_digits(run):
    assert accuracy(run("train_digits")) > 97


@pytest.mark.long
def test_fine_tune(run, tmp_path):
    assert accuracy(run("fine_tune")) > 90
    feeds, path = {"x": np.ones((2, 3, 64, 64), "f4")}, tmp_path / "out" / "digits.onnx"
    ours, theirs = (
        ort.InferenceSession(path).run(None, feeds)[0] for ort in (sd.onnx, onnxruntime)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.long
def test_fashion_mnist_learns_and_resumes(run, tmp_path):
    """On files of that form, in which a picture's label is the place of its one bright row."""
    labels = np.random.default_rng(0).integers(0, 10, 2000).astype("u1")
    pictures = np.repeat((np.arange(28) == 2 * labels[:, None]) * np.uint8(255), 28)
    for part in ("train", "t10k"):
        for name, content in (
            ("images-idx3", bytes(16) + pictures.tobytes()),
            ("labels-idx1", bytes(8) + labels.tobytes()),
        ):
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    run("fashion_mnist", "--data", ".", "--epochs", "1")
    printed = run("fashion_mnist", "--data", ".", "--epochs", "2")
    assert "Resuming" in printed and "Epoch 1" not in printed and accuracy(printed) == 100
