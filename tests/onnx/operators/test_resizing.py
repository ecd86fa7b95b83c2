"""Resize where rounding decides: ties between two elements, and integer results."""

import math
from fractions import Fraction

import numpy as np
import pytest

import strida as sd
from strida.onnx.operators.resizing import resize
from tests.support.onnx_models import fed, single

HALF = Fraction(1, 2)
# The position of new element j, as ONNX defines it. The crop is from 0.1 to 0.7.
POSITIONS = {
    "half_pixel": lambda j, old, new, scale: (j + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda j, old, new, scale: (j + HALF) / scale - HALF if new > 1 else 0,
    "half_pixel_symmetric": lambda j, old, new, scale: (
        old * HALF * (1 - new / (old * scale)) + (j + HALF) / scale - HALF
    ),
    "asymmetric": lambda j, old, new, scale: j / scale,
    "tf_half_pixel_for_nn": lambda j, old, new, scale: (j + HALF) / scale,
    "align_corners": lambda j, old, new, scale: Fraction(j * (old - 1), max(new - 1, 1)),
    "tf_crop_and_resize": lambda j, old, new, scale: (
        (1 + 6 * (Fraction(j, new - 1) if new > 1 else HALF)) * (old - 1) / 10
    ),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
}


@pytest.mark.parametrize("transform", POSITIONS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_elements(transform, rounding):
    def check(old, scale, **target):
        options = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
        found = resize(sd.arange(old), np.float32([0.1, 0.7]), opset=19, **target, **options)
        new = math.floor(old * scale)
        places = [POSITIONS[transform](j, old, new, scale) for j in range(new)]
        assert found.tolist() == [min(max(ROUNDINGS[rounding](p), 0), old - 1) for p in places]

    for old in (2, 14, 21, 30, 58):
        for new in (1, 3, 6, 9, 11, 35, 49):
            check(old, Fraction(new, old), sizes=np.array([new]))
        for scale in map(Fraction, ("0.6", "5/3", "2.5")):
            check(old, scale, scales=np.float32([scale]))


def test_integers_are_rounded():
    node = 'Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , , size)'
    session = sd.onnx.InferenceSession(single(node, 19, "uint8[] x", size=[4]))
    assert fed(session, [np.uint8([10, 12])])[0].tolist() == [10, 11, 11, 12]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("old", "scale"), [(0, 2), (3, 0.25)])
def test_an_axis_may_end_without_elements(mode, old, scale):
    model = single(f'Resize<mode = "{mode}">(x, , by)', 19, "float[] x", by=np.float32([scale, 2]))
    assert fed(sd.onnx.InferenceSession(model), [np.ones((old, 2), "f4")])[0].shape == (0, 4)
