"""The node cases of the onnx package's backend tests."""

import copy
import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import strida as sd


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases()}


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_close(result, expected, rtol, atol):
    if expected is None:
        assert result is None
    elif isinstance(expected, list):
        assert isinstance(result, list)
        for pair in zip(result, expected, strict=True):
            assert_close(*pair, rtol, atol)
    else:
        expected = np.asarray(expected)
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(result, expected)
        else:
            rtol = max(rtol, 2**-6) if expected.dtype.kind == "V" else rtol  # As onnx's runner.
            np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol, atol)


def check_case(case, device="CPU"):
    prepared = sd.onnx.backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        results = prepared.run(list(map(plain, inputs)))
        assert_close(list(results), list(map(plain, outputs)), case.rtol, case.atol)


def check_case_with_unknown_extents(case):
    """They are then symbolic, even those of weights and of options."""
    case = copy.copy(case)
    case.model = copy.deepcopy(case.model)
    for x in case.model.graph.input:
        for extent in x.type.tensor_type.shape.dim:
            extent.Clear()
    check_case(case)
