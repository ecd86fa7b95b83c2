"""Resize where rounding decides: ties between two elements, and integer results."""

import math
from fractions import Fraction

import numpy as np
import pytest

import strida as sd
from strida.onnx.operators.resizing import resize
from tests.support.dynamic import check_stream
from tests.support.onnx_models import fed, model_of, normal, single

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


IMAGE, EXTENTS = "float[1, 2, h, w] x", [(14, 21), (30, 37), (21, 26), (47, 58)]
IMAGES = [[normal(1, 2, *extents)] for extents in EXTENTS]


@pytest.mark.parametrize("transform", POSITIONS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_one_trace_scales_every_shape(transform, mode):
    options = f'mode = "{mode}", coordinate_transformation_mode = "{transform}"'
    roi, by = np.float32([0, 0, 0.1, -0.2, 1, 1, 0.7, 1.1]), np.float32([1, 1, 0.6, 2.5])
    check_stream(single(f"Resize<{options}>(x, roi, by)", 19, IMAGE, roi=roi, by=by), IMAGES)


@pytest.mark.parametrize(
    "options",
    [
        *(f'nearest_mode = "{rounding}"' for rounding in ROUNDINGS),
        'mode = "linear", coordinate_transformation_mode = "align_corners"',
        'mode = "cubic", exclude_outside = 1',
        'mode = "linear", antialias = 1',
        'mode = "linear", keep_aspect_ratio_policy = "not_larger"',
        'keep_aspect_ratio_policy = "not_smaller"',
    ],
)
def test_one_trace_serves_every_size(options):
    model = model_of(
        f"""g ({IMAGE}, float[a, b] like) => (float[] y) {{
            sizes = Shape(like)
            y = Resize<axes = [2, 3], {options}>(x, , , sizes)
        }}""",
        19,
    )
    likes = [normal(4, 8), normal(12, 15), normal(6, 10), normal(9, 17)]
    stream = [[x, like] for (x,), like in zip(IMAGES, likes, strict=True)]
    # With antialiasing, the order of a long sum depends on whether its length is known.
    check_stream(model, stream, tolerance=1e-6 if "antialias" in options else 0)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_one_trace_upsamples_every_shape(mode):
    by = np.float32([1, 1, 2, 5 / 3])
    check_stream(single(f'Upsample<mode = "{mode}">(x, by)', 9, IMAGE, by=by), IMAGES)


def test_a_region_whose_fractions_overflow_int64():
    node = 'Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, , size)'
    model = single(node, 19, "float[n] x", roi=np.float32([1e-30, 1]), size=[3])
    session = sd.onnx.InferenceSession(model)
    # The middle is just beyond the tie, which would round down.
    for n in (4, 6):
        assert fed(session, [np.arange(n, dtype="f4")])[0].tolist() == [0, n // 2, n - 1]
