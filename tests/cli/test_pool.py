from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd

X = np.random.default_rng(0).integers(-3, 4, (2, 2, 7, 6)).astype(np.float32)


@pytest.fixture(autouse=True)
def existing_files(strida):
    np.save("x.npy", X)
    Path("y.npy").write_bytes(b"an earlier result")


@pytest.mark.parametrize(
    ("flags", "function", "size", "options"),
    [
        ("--window 2", sd.max_pool, 2, {}),
        ("--op max --window 3 --stride 2 --padding 1", sd.max_pool, 3, {"stride": 2, "padding": 1}),
        ("--op min --window 3,2 --stride 2,1", sd.min_pool, (3, 2), {"stride": (2, 1)}),
        ("--window 2 --ceil-mode", sd.max_pool, 2, {"ceil_mode": True}),
        ("--window 2 --dilation 2,1", sd.max_pool, 2, {"dilation": (2, 1)}),
        ("--window 2 --padding 1,0", sd.max_pool, 2, {"padding": (1, 0)}),
        ("--window 2 --padding 1:0", sd.max_pool, 2, {"padding": ((1, 0), (1, 0))}),
        ("--window 2 --padding 0:1,1", sd.max_pool, 2, {"padding": ((0, 1), 1)}),
        ("--window 2 --padding same_lower", sd.max_pool, 2, {"padding": "same_lower"}),
        ("--window 2 --layout NHWC", sd.max_pool, 2, {"layout": "NHWC"}),
        ("--op avg --window 2 --nodata -3", sd.avg_pool, 2, {"nodata": -3}),
        ("--op avg --window 2 --nodata 0", sd.avg_pool, 2, {"nodata": 0}),
        (
            "--op avg --window 2 --padding 1 --count-include-pad",
            sd.avg_pool,
            2,
            {"padding": 1, "count_include_pad": True},
        ),
        ("--op sum --window 2", sd.sum_pool, 2, {}),
        ("--op lp --window 2 --p inf", sd.lp_pool, 2, {"p": np.inf}),
        ("--op adaptive-max --output-size 3,2", sd.adaptive_max_pool, (3, 2), {}),
        ("--op adaptive-avg --output-size 1", sd.adaptive_avg_pool, 1, {}),
    ],
)
def test_options_reach_the_function(strida, flags, function, size, options):
    strida.succeeds(f"pool x.npy {flags} -o y.npy")
    assert_array_equal(np.load("y.npy"), np.asarray(function(X, size, **options)), strict=True)


@pytest.mark.parametrize(
    ("flags", "function", "options"),
    [
        ("--window 3 --ties split", sd.max_pool_grad, {"window": 3, "ties": "split"}),
        ("--op min --window 3", sd.min_pool_grad, {"window": 3}),
        ("--op avg --window 3", sd.avg_pool_grad, {"window": 3}),
        ("--op sum --window 3", sd.sum_pool_grad, {"window": 3}),
        ("--op lp --window 3", sd.lp_pool_grad, {"window": 3}),
        ("--op adaptive-max --output-size 2", sd.adaptive_max_pool_grad, {"output_size": 2}),
        ("--op adaptive-avg --output-size 2", sd.adaptive_avg_pool_grad, {"output_size": 2}),
    ],
)
def test_grad_writes_the_gradient(strida, flags, function, options):
    dy = np.arange(16, dtype=np.float32).reshape(2, 2, 2, 2)
    np.save("dy.npy", dy)
    strida.succeeds(f"pool x.npy {flags} --grad dy.npy -o dx.npy")
    assert_array_equal(np.load("dx.npy"), np.asarray(function(X, dy, **options)), strict=True)


def test_indices_go_to_a_second_file(strida):
    np.save("row.npy", np.float32([[[4, 9, 7, 2]]]))
    printed = strida.succeeds("pool row.npy --window 2 --indices i.npy -o y.npy")
    assert np.load("y.npy").tolist() == [[[9, 7]]]
    assert np.load("i.npy").tolist() == [[[1, 2]]]
    assert printed == "y.npy: (1, 1, 2) float32 NCL\ni.npy: (1, 1, 2) int64 NCL\n"


@pytest.mark.parametrize(("nodata", "dtype"), [(2**63 - 1, "int64"), (np.nan, "float32")])
def test_nodata_is_read_exactly(strida, nodata, dtype):
    np.save("row.npy", np.array([nodata, 5], dtype))
    strida.succeeds(f"pool row.npy --window 2 --layout L --nodata {nodata} -o y.npy")
    assert np.load("y.npy").tolist() == [5]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--op max needs --window"),
        ("--op adaptive-avg --window 2", "--op adaptive-avg needs --output-size"),
        ("--op adaptive-avg --output-size 2 --stride 2", "--stride does not apply"),
        ("--window 2 --p 3", "--p does not apply to --op max"),
        ("--window 2 --count-include-pad", "--count-include-pad does not apply"),
        ("--op avg --window 2 --indices i.npy", "--indices does not apply to --op avg"),
        ("--window 2 --indices i.npy --grad x.npy", "--indices does not apply with --grad"),
        ("--op mean --window 2", "'mean' is not one of"),
        ("--window 3x3", "'3x3' is not like 3"),
        ("--window 2 --padding full", "'full' is not like 1"),
        ("--window 2 --nodata null", "'null' is not a number"),
        ("--window 0", "window must be at least 1"),
        ("--window 2,2,2", "one entry for each of the 2 pooled axes"),
        ("--window 9", "no window fits"),
        ("--window 2 --padding 2", "touches no real cell"),
        ("--window 2 --layout HWC", "names 3 axes"),
        ("--window 2 --ties last", "ties must be one of"),
        ("--window 2 --nodata 1e60", "does not fit float32"),
        ("--op lp --window 2 --p 0", "p must be a number above zero"),
        ("--window 2 --grad x.npy", "dy has shape (2, 2, 7, 6)"),
    ],
)
def test_bad_options_name_the_cause(strida, flags, cause):
    assert cause in strida.fails(f"pool x.npy {flags} -o y.npy")


@pytest.mark.parametrize(
    ("shape", "hint"),
    [((8, 8), "'HW'"), ((8, 8, 3), "--layout HWC"), ((2, 8, 8, 4), "--layout NHWC")],
)
def test_an_array_that_looks_like_a_photo_needs_a_layout(strida, shape, hint):
    np.save("photo.npy", np.zeros(shape, np.uint8))
    assert hint in strida.fails("pool photo.npy --window 2 -o y.npy")


def test_pooling_on_a_device(strida, gpu):
    np.save("x.npy", np.float32([[[1, 5, 3, 2]]]))
    before = gpu.uploads
    strida.succeeds(f"pool x.npy --window 2 --device {gpu.name} -o y.npy")
    assert (np.load("y.npy").tolist(), gpu.uploads) == ([[[5, 3]]], before + 1)
    assert "no device is named 'tpu'" in strida.fails("pool x.npy --window 2 --device tpu -o y.npy")
