import numpy as np

import strida as sd
from tests.support.graphs import assert_same, run_compiled, step_names

X = np.linspace(-1, 1, 12, dtype="f4").reshape(3, 4)


def test_one_loop_stores_each_copy_of_a_result():
    def f(x):
        y = sd.tanh(x + 1)
        return y, y, y

    assert len(step_names(f, X)) == 1
    results = run_compiled(f, X)
    assert_same(results, [np.tanh(X + 1)] * 3)
    assert not np.shares_memory(*results[:2])


def test_a_state_that_is_also_stacked():
    def f(xs):
        return sd.scan(lambda total, x: (total + x,) * 2, xs[0] * 0, xs)

    assert_same(run_compiled(f, X), [X.sum(0), X.cumsum(0)], scale=1)
