import pytest

import strida as sd
from strida.core.spec import Spec
from strida.ops import registry
from strida.ops.pooling.attributes import Pooling


@pytest.mark.parametrize(
    ("name", "needs"),
    [("max_pool", {"dy", "x", "y"}), ("avg_pool", {"dy"}), ("max_unpool", {"dy", "indices"})],
)
def test_what_a_gradient_reads(name, needs):
    assert sd.ops.get(name).grad_needs == needs


def test_shape_rules_need_no_data():
    pooling = Pooling("max", sd.PoolConfig(3, stride=2), return_indices=True)
    y, indices = sd.ops.get("max_pool").infer([Spec((8, 3, 162, 2**30), sd.uint32)], pooling)
    assert y == ((8, 3, 80, 2**29 - 1), sd.uint32)
    assert indices == (y.shape, sd.int64)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(sd.ArgumentError, match=r"no operator is named 'maxpool'.*max_pool"):
        sd.ops.get("maxpool")


def test_a_name_is_taken_once():
    with pytest.raises(sd.ArgumentError, match="already an operator named 'max_pool'"):
        registry.add(sd.ops.get("max_pool"))
