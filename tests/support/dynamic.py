"""Compares a session whose extents are symbolic with the same model at fixed shapes."""

import collections
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx
import pytest

import strida as sd
from strida.backends.cpu.buffers import BufferPool
from strida.compiler.dynamic import DynamicFunction
from tests.support.graphs import GuardedDevice, scattered
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import fed


@contextmanager
def counting():
    """It counts the traces and the symbolic lowerings of the segments that are compiled."""
    counts = collections.Counter()

    def counted(method, name):
        original = getattr(DynamicFunction, method)

        def call(*arguments, **options):
            counts[name] += 1
            return original(*arguments, **options)

        return mock.patch.object(DynamicFunction, method, call)

    with counted("__init__", "traces"), counted("_lowered", "lowerings"):
        yield counts


@contextmanager
def guarded_memory():
    """The results and the arenas of the programs that are bound in it end at protected pages."""

    def allocator(pool, tensor, user=None):
        return GuardedDevice.allocator(pool, tensor)

    def arena_allocator(pool, nbytes, user=None):
        return GuardedDevice.arena_allocator(pool, nbytes)

    with mock.patch.multiple(BufferPool, allocator=allocator, arena_allocator=arena_allocator):
        yield


def with_fixed_shapes(model, arrays):
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    for declared, array in zip(fixed.graph.input, arrays, strict=True):
        shape = declared.type.tensor_type.shape
        shape.Clear()
        shape.SetInParent()
        for extent in array.shape:
            shape.dim.add().dim_value = extent
    return fixed


def per_shape(model, arrays):
    return fed(sd.onnx.InferenceSession(with_fixed_shapes(model, arrays)), arrays)


def scattered_feeds(rng, arrays):
    """In guarded memory, and often transposed, reversed, broadcast or with gaps."""
    layouts = random.Random(int(rng.integers(2**32)))
    return [scattered(layouts, x) if x.size else x for x in arrays]


def check_call(session, model, arrays, tolerance=0):
    """It must give what the fixed shapes give, or fail as they do. Returns the results or None."""
    try:
        expected = per_shape(model, arrays)
    except sd.StridaError as error:
        with pytest.raises(type(error)):
            fed(session, arrays)
        return None
    assert_close(results := fed(session, arrays), expected, tolerance, tolerance)
    return results


def check_stream(model, stream, most_traces=1, tolerance=0):
    """One session takes all the feeds. Without a tolerance, the results must be the same bits."""
    expected = [per_shape(model, arrays) for arrays in stream]
    session = sd.onnx.InferenceSession(model)
    with counting() as counts:
        for arrays, wanted in zip(stream, expected, strict=True):
            with np.errstate(all="ignore"):
                assert_close(fed(session, arrays), wanted, tolerance, tolerance)
    assert counts["traces"] <= most_traces
    return counts
