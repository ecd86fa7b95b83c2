import numpy as np
import pytest

import strida as sd
from tests.support.effort import draws
from tests.support.graphs import GuardedDevice, run_compiled
from tests.support.kernels import TARGETS

X = np.ones((1, 32, 16, 16), "f4")
# Each of them sums to one.
PRODUCTS = {
    "direct": lambda x: sd.nn.conv(x, np.full((32, 32, 1, 1), 2**-5, "f4")),
    "winograd": lambda x: sd.nn.conv(x, np.full((32, 32, 3, 3), 1 / 288, "f4")),
    "depthwise": lambda x: sd.nn.conv(x, np.full((32, 1, 2, 2), 0.25, "f4"), groups=32),
    "linear": lambda x: x @ np.full((16, 16), 2**-4, "f4"),
    "gemv": lambda x: x[0, 0, :1] @ np.full((16, 16), 2**-4, "f4"),
    "matmul": lambda x: x @ (x / 16),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_fused_steps_keep_subnormal_numbers(product):
    tiny = np.float32(3e-41)

    def steps(x, tiny):
        y = product(x)
        return sd.log(sd.exp(y * -95)), y * tiny

    logarithm, scaled = run_compiled(steps, X, np.array(tiny))
    np.testing.assert_allclose(logarithm, -95, atol=1e-3)
    np.testing.assert_allclose(scaled, tiny, rtol=1e-3)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
@pytest.mark.parametrize("is_constant", [True, False], ids=["direct", "matmul"])
def test_interleaved_rows_keep_their_own_operands(target, is_constant):
    """Whole and partial tiles, with a value for each column, for each row and for each element."""
    for seed in draws(6):
        rng = np.random.default_rng(seed)
        m, k, n = rng.integers(33, 60), rng.integers(16, 40), rng.choice([64, 128, 121])
        a, b, bias, gain, residual = (
            rng.uniform(-1, 1, shape).astype("f4") for shape in [(m, k), (k, n), n, (m, 1), (m, n)]
        )

        def steps(a, given, bias, gain, residual, b=b):
            y = sd.tanh((a @ (b if is_constant else given) + bias) * gain) * 0.5
            return y + residual, y > residual

        total, is_above = run_compiled(
            steps, a, b, bias, gain, residual, device=GuardedDevice(target)
        )
        y = np.tanh((a.astype(float) @ b + bias) * gain) * 0.5
        np.testing.assert_allclose(total, y + residual, atol=1e-5)
        assert (is_above == (y > residual))[abs(y - residual) > 1e-5].all()


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_a_result_that_is_large_enough_to_prefetch(target):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(-1, 1, (22_001, 24)).astype("f4"), rng.uniform(-1, 1, (24, 24)).astype("f4")
    (y,) = run_compiled(lambda x: x @ w + x, x, device=GuardedDevice(target))
    np.testing.assert_allclose(y, x.astype(float) @ w + x, atol=1e-5)


def test_steps_on_the_scores_of_attention_keep_subnormal_numbers():
    q, k, v = np.random.default_rng(0).uniform(0, 1, (3, 2, 32, 4)).astype("f4")

    def attention(q, k, v):
        return sd.nn.softmax(sd.log(sd.exp(q @ k.mT - 93))) @ v

    weights = np.exp(q.astype(float) @ k.mT)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(run_compiled(attention, q, k, v)[0], expected, rtol=1e-4)
