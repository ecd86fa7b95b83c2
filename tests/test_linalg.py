import numpy as np
import pytest
from numpy.testing import assert_allclose

import strida as sd

RNG = np.random.default_rng(0)
TALL = RNG.normal(size=(2, 4, 3))
SQUARE = RNG.normal(size=(2, 3, 3))
POSITIVE = TALL.mT @ TALL
MATRIX_NORMS = ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]

CALLS = [
    *[(name, [POSITIVE], {}) for name in ("cholesky", "det", "slogdet", "inv", "eigh", "eigvalsh")],
    *[(name, [TALL], {}) for name in ("qr", "svd", "svdvals", "pinv", "matrix_transpose")],
    *[(name, [TALL], {"offset": -1}) for name in ("diagonal", "trace")],
    *[("matrix_power", [SQUARE, n], {}) for n in (-3, 0, 1, 6)],
    *[("matrix_norm", [x], {"ord": p}) for p in MATRIX_NORMS for x in (TALL, TALL[0] * 1j)],
    *[
        ("vector_norm", [x], {"ord": p, "axis": axis})
        for p in (0, 1, 2, 3, -1, np.inf, -np.inf)
        for x, axis in [(TALL, None), (TALL + 1j, None), (TALL + 1j, (0, 2))]
    ],
    ("eigvals", [SQUARE], {}),
    ("solve", [SQUARE, TALL.mT], {}),
    ("matrix_rank", [TALL @ TALL.mT], {}),
    ("outer", [TALL[0, 0], TALL[0, :, 0]], {}),
    ("cross", [SQUARE, SQUARE[:1] + 1], {"axis": -2}),
    ("vecdot", [TALL * 1j, TALL[0]], {"axis": -2}),
    ("tensordot", [TALL, SQUARE], {"axes": ([2, 0], [1, 0])}),
]


@pytest.mark.parametrize(("name", "arguments", "options"), CALLS)
def test_results_agree_with_numpy(name, arguments, options):
    results = getattr(sd.linalg, name)(*arguments, **options)
    expected = getattr(np.linalg, name)(*arguments, **options)
    if isinstance(expected, tuple):
        assert results._fields == expected._fields
    else:
        results, expected = [results], [expected]
    for result, part in zip(results, expected, strict=True):
        assert (type(result), result.shape) == (sd.Tensor, part.shape)
        assert_allclose(np.asarray(result), part, atol=1e-12)


def test_half_types_are_computed_in_float32():
    x = sd.asarray([[2.0, 0.0], [0.0, 4.0]], dtype=sd.bfloat16)
    assert int(sd.linalg.matrix_rank(x)) == 2
    for inverse in (sd.linalg.inv(x), sd.linalg.pinv(x)):
        assert (inverse.dtype, inverse.tolist()) == (sd.bfloat16, [[0.5, 0], [0, 0.25]])
