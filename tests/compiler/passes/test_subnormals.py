import numpy as np
import pytest

import strida as sd
from strida.compiler import passes
from tests.support.graphs import traced

X, W = np.zeros((4, 8), "f4"), np.ones((8, 8), "f4")
BIAS = np.float32([1e-40, -1e-42, 0, 1, 2, 3, 4, 5])


def keeps_bias(after, chosen=passes.ALL):
    function = passes.run_passes(traced(lambda x: after(x @ W + BIAS), X), chosen)
    constants = [x.data for node in function.nodes for x in node.inputs if x.data is not None]
    (bias,) = [data for data in constants if data.size == BIAS.size]
    np.testing.assert_array_equal(bias[2:], BIAS[2:])
    return bias[:2].all()


@pytest.mark.parametrize("activation", [sd.nn.gelu, lambda y: y * sd.nn.sigmoid(y)])
def test_a_bias_that_only_a_product_sees_is_flushed(activation):
    assert not keeps_bias(lambda y: activation(y) @ W)
    assert keeps_bias(lambda y: activation(y) @ W, passes.FOR_EXPORT)


@pytest.mark.parametrize(
    "after",
    [
        sd.nn.gelu,
        lambda y: (y @ W, y),
        lambda y: sd.log(y) @ W,
        lambda y: (y * 1e30) @ W,
        lambda y: sd.where(y > 0, y + 1, y) @ W,
    ],
)
def test_a_bias_that_can_be_seen_is_kept(after):
    assert keeps_bias(after)
