"""How a stored tree is fitted to `like`."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd

# The first release made this in three steps of AdamW, and `y` is the result that it then gave for
# `x`. It trained merged weights as one and a formula's constants too, but not `logit_scale`.
RELEASED = Path(__file__).with_name("fine_tuned_1.safetensors")
OPTIMISER = sd.optim.AdamW()
W = np.float32([1, 2])
LIKES = {
    "fresh": lambda params: params,
    "stepped": lambda params: OPTIMISER.update(params, params, OPTIMISER.init(params))[0],
    "numpy": lambda params: {name: np.array(w) for name, w in params.items()},
    "partly frozen": lambda params: {
        name: params[name] for name in ("w", "ones#2of2", "zeros#1of3")
    },
}


@pytest.mark.parametrize("change", LIKES.values(), ids=LIKES)
def test_a_run_of_the_first_release_resumes_whole(change, tmp_path):
    model, stored = sd.onnx.load(RELEASED.with_suffix(".onnx")), sd.load_checkpoint(RELEASED)
    params = change(model.params)
    like = {"params": params, "state": OPTIMISER.init(params), "x": stored["x"], "y": stored["y"]}
    run = sd.load_checkpoint(RELEASED, like)
    sd.save_checkpoint(tmp_path / "again", run)
    for each in (stored, run, sd.load_checkpoint(tmp_path / "again", like)):
        assert_allclose(model.apply(each["params"], {"x": run["x"]})[0], run["y"], atol=1e-5)
    assert_array_equal(run["state"]["mean"]["ones#2of2"], stored["state"]["mean"]["ones"])
    state = OPTIMISER.update(run["params"], run["params"], run["state"])[1]
    assert {int(count) for count in state["updates"].values()} == {4}


def test_further_weights_come_to_the_device_of_the_others(tmp_path, device):
    sd.save_checkpoint(tmp_path / "c", {"w": W, "scale": W * 3})
    loaded = sd.load_checkpoint(tmp_path / "c", {"w": sd.asarray(W, device=device)})
    assert loaded["scale"].device is device and loaded["scale"].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("stored", "like", "message"),
    [
        ({"w": W, "a": W}, {"w": W, "b": W}, r"lacks tree\['b'\]; it also has tree\['a'\]"),
        ({"w": W}, {"w": W, "step": np.int64(0)}, r"lacks tree\['step'\]"),
        ({"w": W}, {"gain": np.float32(1)}, r"lacks tree\['gain'\]"),
        ({"w": W, "epoch": 3}, {"w": W}, r"also has tree\['epoch'\]"),
        ({"w": W}, {"w#1of2": W[:1]}, r"should be float32 \(1,\)"),
    ],
)
def test_other_differences_are_refused(stored, like, message, tmp_path):
    sd.save_checkpoint(tmp_path / "c", stored)
    with pytest.raises(sd.ModelError, match=message):
        sd.load_checkpoint(tmp_path / "c", like)
