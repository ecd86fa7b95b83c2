import numpy as np
import pytest

import strida as sd
from tests.support.graphs import run_compiled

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


def test_steps_on_the_scores_of_attention_keep_subnormal_numbers():
    q, k, v = np.random.default_rng(0).uniform(0, 1, (3, 2, 32, 4)).astype("f4")

    def attention(q, k, v):
        return sd.nn.softmax(sd.log(sd.exp(q @ k.mT - 93))) @ v

    weights = np.exp(q.astype(float) @ k.mT)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(run_compiled(attention, q, k, v)[0], expected, rtol=1e-4)
