import math

import numpy as np
import pytest

import strida as sd
from strida.core.dtypes import as_number, held_as


@pytest.mark.parametrize(
    ("number", "dtype", "expected"),
    [
        (255.0, sd.uint8, 255),
        (2**64 - 1, sd.uint64, 2**64 - 1),
        (True, sd.bool, 1),
        (0.1, sd.float32, float(np.float32(0.1))),
        (-3.4028235e38, sd.float32, float(np.finfo(np.float32).min)),
        (-math.inf, sd.float16, -math.inf),
    ],
)
def test_a_number_is_held_as_the_data_was(number, dtype, expected):
    assert held_as(number, dtype, "nodata") == expected


@pytest.mark.parametrize(
    ("number", "name"),
    [
        (2**24 + 1, "float32"),
        (257, "bfloat16"),
        (1e-60, "float32"),
        (10**400, "float64"),
        (math.inf, "int8"),
    ],
    ids=["rounds", "rounds in bfloat16", "underflows", "overflows", "infinite integer"],
)
def test_a_number_that_would_become_another_is_refused(number, name):
    with pytest.raises(sd.DTypeError, match=f"does not fit {name}"):
        held_as(number, getattr(sd, name), "nodata")


def test_numpy_scalars_become_python_numbers():
    assert type(as_number(np.uint8(3), "nodata")) is int
    assert type(as_number(np.array(0.5, np.float32), "nodata")) is float


def test_every_nan_makes_the_same_key():
    assert len({as_number(nan, "nodata") for nan in (float("nan"), np.float32("nan"))}) == 1
