import numpy as np
import pytest

import strida as sd
from strida.ops.attributes import GatherKey
from strida.tensor.dispatch import emit
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice
from tests.support.kernels import TARGETS
from tests.support.random_kernels import check_random_gather


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_gathers_agree_with_numpy(target):
    for number in draws(30):
        check_random_gather(number + 100 * TARGETS.index(target), GuardedDevice(target))


@pytest.mark.slow
def test_gathers_as_neon(tmp_path):
    for number in range(4):
        check_random_gather(number, GuardedDevice(NEON, tmp_path))


@pytest.mark.parametrize(
    "index", [np.int64(5), np.int64(-6), np.int64(2**62), np.uint64(2**64 - 1)]
)
def test_an_index_out_of_range_is_an_error(index, device):
    x, indices = (
        sd.asarray(a, device=device) for a in (np.ones((5, 3)), np.array([0, index], index.dtype))
    )

    def assign(x, i):
        return emit("scatter", [x, x[0], i], GatherKey((True,)))

    for f in (lambda x, i: x[i] * 2, sd.grad(lambda x, i: sd.sum(x[i])), assign):
        with pytest.raises(sd.BoundsError, match=r"index -?\d+ is out of"):
            sd.jit(f)(x, indices)
