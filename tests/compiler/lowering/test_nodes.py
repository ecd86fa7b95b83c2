"""A scatter writes into its input only if nothing else needs that."""

import numpy as np
import pytest

import strida as sd
from strida.ops.attributes import GatherKey
from strida.tensor.dispatch import emit
from tests.support.graphs import assert_same


def assigned(x, rows):
    return emit("scatter", [x, sd.asarray(np.float32(-1)), rows], GatherKey((True,)))


FUNCTIONS = {
    "an input": lambda x, rows: [assigned(x, rows), x + 0.5],
    "a temporary": lambda x, rows: [assigned(x * 2, rows)],
    "a result": lambda x, rows: [y := x * 2, assigned(y, rows)],
    "read later": lambda x, rows: [assigned(y := x * 2, rows) + y],
    "viewed": lambda x, rows: [(y := x * 2)[::-1], assigned(y, rows)],
    "joined": lambda x, rows: [assigned(sd.concat([x * 2, x]), rows)],
    "a part is a result": lambda x, rows: [y := x * 2, assigned(sd.concat([y, x]), rows)],
    "a part is read later": lambda x, rows: [assigned(sd.concat([y := x * 2, x]), rows)[:20] + y],
    "then joined": lambda x, rows: [sd.concat([assigned(x * 2, rows), x])],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_a_scatter_overwrites(name, device):
    arrays = np.arange(60, dtype=np.float32).reshape(20, 3), np.array([1, 7])
    wanted = FUNCTIONS[name](*map(sd.asarray, arrays))
    compiled, given = sd.jit(FUNCTIONS[name]), [sd.asarray(x, device=device) for x in arrays]
    for _ in range(2):
        assert_same(compiled(*given), wanted)
