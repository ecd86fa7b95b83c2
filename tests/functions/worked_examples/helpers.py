"""Small arrays whose elements can be worked out by hand, and a strict comparison."""

import math

import numpy as np

import strida as sd


def floats(values):
    return sd.asarray(values, dtype=sd.float32)


def counting(shape, *, start=1, dtype=sd.float32, order="C"):
    """Consecutive numbers in row-major order, whatever the order in memory."""
    line = sd.arange(start, start + math.prod(shape), dtype=dtype)
    return sd.reshape(line, shape).copy(order=order)


def in_memory(x):
    """The elements of a dense tensor, by rising address."""
    return np.asarray(x).ravel(order="K").tolist()


def assert_holds(x, expected, dtype=sd.float32, *, atol=0):
    """x is a tensor of this type, with the shape and the values of a nested list."""
    assert isinstance(x, sd.Tensor)
    assert (x.shape, x.dtype) == (np.shape(expected), dtype)
    np.testing.assert_allclose(np.asarray(x), expected, rtol=0, atol=atol)
