import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from einops import array_api as einops

import strida as sd

GRID = np.arange(24.0).reshape(2, 3, 4)

# SciPy reads its setting when it is first imported, so this needs a process of its own.
ECOSYSTEM = """
import sklearn
import strida as sd
from scipy.special import logsumexp
from sklearn.decomposition import PCA

total = logsumexp(sd.log(sd.asarray([[1.0, 3.0], [2.0, 6.0]])), axis=1)
assert type(total) is sd.Tensor and sd.max(abs(sd.exp(total) - [4, 8])) < 1e-12

with sklearn.config_context(array_api_dispatch=True):
    line = PCA(1, svd_solver="full").fit_transform(sd.asarray([[0.0, 0.0], [3, 4], [6, 8]]))
assert type(line) is sd.Tensor and sd.max(abs(abs(line[:, 0]) - [5, 0, 5])) < 1e-12
"""


@pytest.mark.slow
def test_scipy_and_scikit_learn_take_and_return_tensors():
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", ECOSYSTEM], env=environment, check=True)


def test_einops_takes_and_returns_tensors():
    x = sd.asarray(GRID)
    results = [
        (einops.rearrange(x, "a b c -> c (a b)"), GRID.reshape(6, 4).T),
        (einops.reduce(x, "a b (c 2) -> b c", "max"), GRID[1, :, 1::2]),
        (einops.repeat(x, "a b c -> a (b 2) c"), GRID.repeat(2, 1)),
        (einops.pack([x, x[:, 0]], "a * c")[0], GRID[:, [0, 1, 2, 0]]),
    ]
    for result, expected in results:
        assert type(result) is sd.Tensor
        assert result.tolist() == expected.tolist()


def test_ufuncs_give_tensors_and_other_numpy_functions_give_arrays():
    x = sd.asarray(GRID)
    assert type(np.exp(x)) is type(np.add.reduce(x)) is type(np.divmod(x, 2)[1]) is sd.Tensor
    assert type(np.concatenate([x, x])) is np.ndarray
    assert np.sum(x) == np.median(x) * 24 == 276


def test_numpy_writes_into_the_object_that_it_was_given():
    total = same = np.zeros(2)
    total += sd.ones(2)
    out = sd.zeros(2)
    assert total is same and np.add(total, 1, out=out) is out
    assert out.tolist() == [2, 2]


@pytest.mark.parametrize("name", ["bool", "bfloat16", "complex64"])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_and_pickles_are_independent_and_keep_type_and_order(duplicate, name):
    x = sd.asarray(GRID, dtype=name, order="F")
    other = duplicate(x)
    assert (other.tolist(), other.dtype, other.order) == (x.tolist(), x.dtype, "F")
    other[0, 0, 0] = True
    assert not x[0, 0, 0]
    assert duplicate(x.device) is x.device


def test_a_pickle_names_nothing_private():
    assert pickle.dumps(sd.ones(1), protocol=0).startswith(b"cstrida\nasarray\n")


def test_a_star_import_keeps_the_builtins():
    names = {}
    exec("from strida import *", names)
    assert {"exp", "max_pool", "Tensor", "float32"} <= set(names)
    assert not {"sum", "max", "bool", "abs", "array", "core"} & set(names)
