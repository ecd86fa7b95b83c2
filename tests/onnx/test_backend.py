"""The node cases of the onnx package. Each passes, or is refused with a StridaError."""

import re

import numpy as np
import onnx
import pytest

import strida as sd
from tests.support.onnx_cases import check_case, check_case_with_unknown_extents, node_cases

PARTS = 8
# These expect the numbers of one generator, or count the ceil-mode overhang in an average.
EXEMPT = re.compile(
    r"test_(bernoulli.*|training_dropout(_default)?(_mask)?"
    r"|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True)"
)
LACKING = re.compile(
    r"the type |ai\.onnx\.(ml|preview\.training)|DequantizePacked|ImageDecoder|MelWeight|TfIdf"
)


@pytest.mark.parametrize("check", [check_case, check_case_with_unknown_extents])
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.slow
def test_node_cases(part, check):
    passed = 0
    for name, case in list(node_cases().items())[part::PARTS]:
        try:
            if not EXEMPT.fullmatch(name):
                check(case)
                passed += 1
        except sd.ModelError as refusal:
            assert LACKING.search(str(refusal)) and "pool" not in name, f"{name}: {refusal}"
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
    assert passed >= 1900 / PARTS


def test_a_single_node_and_outputs_by_name():
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    assert sd.onnx.backend.run_node(node, [np.float32([-1, 2])])["y"].tolist() == [0, 2]
