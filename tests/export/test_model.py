"""Exported graphs pass ONNX's checker, and give the same results in ONNX Runtime."""

import random

import numpy as np
import onnx
import pytest

import strida as sd
from strida.tensor.dispatch import emit
from strida.transforms import trees
from tests.support.graphs import assert_same, run_eagerly
from tests.support.onnx_models import fed, in_onnxruntime, normal
from tests.support.operators import CASES
from tests.support.random_graphs import random_graph

X = normal(2, 3, 9, 8)
WITHOUT_COUNTERPART = {
    "atan2", "bitwise_left_shift", "bitwise_right_shift", "cholesky", "conv_weight_grad",
    "copysign", "cumulative_prod",
    "eig", "eigh", "eigvals", "eigvalsh", "fft", "hfft", "ifft", "ihfft", "imag", "inv", "irfft",
    "isin", "nextafter", "nonzero", "pinv", "qr", "repeat_each", "rfft", "searchsorted", "signbit",
    "slogdet", "solve", "svd", "svdvals", "unique_all", "unique_counts", "unique_inverse",
    "unique_values",
}  # fmt: skip


def exported(f, *arrays):
    graph = sd.Graph()
    results = f(*(graph.input(f"t{n}", x.shape, x.dtype) for n, x in enumerate(arrays)))
    for n, y in enumerate(trees.flatten(results)[0]):
        graph.output(f"y{n}", y)
    return graph.to_onnx()


def check(f, *arrays, message=""):
    onnx.checker.check_model(model := exported(f, *arrays), full_check=True)
    expected = run_eagerly(f, *arrays)
    assert_same(in_onnxruntime(model, *arrays), expected, message, slack=8)
    return model, expected


@pytest.mark.parametrize("name", sorted({case.name for case in CASES} - WITHOUT_COUNTERPART))
def test_each_array_operator(name):
    for case in (case for case in CASES if case.name == name and case.inputs):
        is_complex = name == "astype" and case.attributes.dtype.kind == "c"
        if not (is_complex or (name == "cumulative_sum" and case.attributes.include_initial)):
            inputs = [x.astype("f4") if x.dtype == "f8" else x for x in case.inputs]
            check(
                lambda *xs, case=case: emit(name, xs, case.attributes), *inputs, message=str(case)
            )


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs(seed):
    f, arrays = random_graph(random.Random(seed), "float32")
    check(f, *arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int32"])
@pytest.mark.parametrize("pool", [sd.max_pool, sd.min_pool, sd.avg_pool, sd.sum_pool, sd.lp_pool])
@pytest.mark.slow
def test_pooling(pool, dtype):
    configs = [
        sd.PoolConfig(3, stride=2, padding=1),
        sd.PoolConfig((2, 3), stride=2, padding=[(1, 0), (0, 1)], ceil_mode=True),
        sd.PoolConfig(2, stride=1, dilation=2, padding="same_lower", layout="NHWC"),
        sd.PoolConfig(2, dilation=3, padding=2, layout="WHCN"),
        sd.PoolConfig(2, layout="DCHW"),
    ]
    options = [{}, {"count_include_pad": True}] if pool is sd.avg_pool else [{}]
    check(
        lambda x: [pool(x, c, **o) for c in configs for o in options], (X * 20 + 99).astype(dtype)
    )


PROGRAMS = {
    "indices": lambda x: sd.max_pool(x[0], 2, layout="HWC", return_indices=True),
    "adaptive": lambda x: [sd.adaptive_avg_pool(x, (4, 3)), sd.adaptive_max_pool(x, (5, 1))],
    "network": lambda x: sd.nn.log_softmax(
        sd.nn.gelu(sd.nn.conv(x, normal(6, 1, 3, 2), normal(6), padding="same", groups=3)), 1
    ),
    "upward": lambda x: sd.nn.resize(
        sd.nn.conv_transpose(x, normal(3, 2, 3, 3), stride=2), scale=1.5, mode="linear"
    ),
    "gradient": sd.grad(lambda x: sd.sum(sd.nn.layer_norm(x[:, [2, 0, 2], 1:]) ** 3)),
    "branch": lambda x: sd.cond(sd.sum(x) > 0, lambda: x + 1, lambda: x * X),
    "loop": lambda x: sd.while_loop(lambda s: sd.max(s) < 50, lambda s: s * 2 + abs(x), x),
    "scan": lambda x: sd.scan(lambda s, row: (s * row + x[0], s.sum()), x[1], x, reverse=True),
    "counted scan": lambda x: sd.scan(lambda s, _: (s + 1, x * s), 0, length=3),
    "scan's gradient": sd.grad(
        lambda x: sd.scan(lambda s, r: (sd.sin(s * r), s), x[0], x)[0].sum()
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_go_there_and_back(name):
    model, expected = check(PROGRAMS[name], X)
    assert_same(fed(sd.onnx.InferenceSession(model), [X]), expected, slack=8)


def test_all_that_is_inexpressible_is_named():
    with pytest.raises(sd.ModelError, match=r"to_onnx: .*atan2, max_pool with nodata"):
        exported(lambda x: sd.atan2(sd.max_pool(x, 2, nodata=np.nan), 1), X)


@pytest.mark.parametrize("f", [sd.remainder, sd.floor_divide, sd.logaddexp, sd.hypot])
def test_formulas_hold_at_the_ends_of_the_range(f):
    pairs = [(1e9, 7), (1, 0.1), (-1, 0.1), (5, np.inf), (-np.inf, -np.inf), (3e20, 4e20), (1, 0)]
    a, b = np.float32(pairs).T.copy()
    np.testing.assert_allclose(in_onnxruntime(exported(f, a, b), a, b), run_eagerly(f, a, b), 1e-6)
