"""Models of the half types, which the CPU computes in float32."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import strida as sd
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import fed, in_onnxruntime, model_of, normal

X = np.float16([700, 1.003, -260])  # Two of the squares are past the type's range.
BRANCHES = """If(yes) <then_branch = t () => (float16[3] a) { %s },
                       else_branch = e () => (float16[3] b) { b = Neg(x) }>"""


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float16[3] y", "y = Div(square, x)"),
        ("float16[3] square, float16[3] y", "y = Div(square, x)"),
        ("float[3] y", "y = Cast<to = 1>(square)"),
        ("float16[3] y", "same = CastLike(square, x) y = Sqrt(same)"),
        ("float16[6] y", "both = Concat<axis = 0>(square, square) y = Sqrt(both)"),
        ("float16[3] y", "big = Mul(w, w) y = Div(big, x)"),
        ("bool[3] y", "y = IsInf(square)"),
        ("float16[3] y", "s = SequenceConstruct(square, x) y = SequenceAt(s, zero)"),
        ("float16[3] y", "y = " + BRANCHES % "inner = Mul(x, x) a = Div(inner, x)"),
        (
            "float16[3] y, float[1] mean",
            "y, mean = LayerNormalization(x, w)",
        ),
    ],
)
def test_as_in_onnxruntime(outputs, body):
    text = f"g (float16[3] x, bool yes) => ({outputs}) {{ square = Mul(x, x) {body} }}"
    model = model_of(text, 21, w=np.float16([300, 2, 400]), zero=0)
    arrays = [X, np.array(True)]
    expected = in_onnxruntime(model, *arrays)
    assert_close(fed(sd.onnx.InferenceSession(model), arrays), expected, 1e-3, 0)


def test_values_stay_wide_across_host_steps_and_into_subgraphs():
    model = model_of(
        f"""g (float16[3] x, bool yes) => (float16[3] y, float16[k] z) {{
            square = Mul(x, x)
            y = {BRANCHES % "a = Div(square, x)"}
            different = Unique(square)
            z = Sqrt(different)
        }}"""
    )
    results = fed(sd.onnx.InferenceSession(model), [X, np.array(True)])
    assert_close(results, [X, np.sort(abs(X))], 0, 0)


@pytest.mark.parametrize("conversion", ["Cast<to = 10>(x)", "CastLike(x, like)"])
def test_a_cast_to_a_half_type_rounds(conversion):
    model = model_of(f"""g (float[2] x, float16[3] h) => (float[2] y) {{
        like = Abs(h) narrow = {conversion} twice = Add(narrow, narrow) y = Cast<to = 1>(twice)
    }}""")
    (y,) = fed(sd.onnx.InferenceSession(model), [np.float32([4097, 60000]), X])
    assert y.tolist() == [8192, 120000]


def test_a_result_has_the_type_that_onnx_gives_it():
    model = model_of(
        """g (float16[1,3] x, float[3] scale) => (float[] a, float16[] b, float[] c, float16[] d,
                                                  float[] e, float16[] f, uint16[] bits) {
            h = Abs(x)
            a = RMSNormalization(h, scale)
            b = EyeLike(h)
            c = EyeLike<dtype = 1>(h)
            d = Pow(h, scale)
            e = Pow(scale, h)
            f = DequantizeLinear(steps, step)
            bits = BitCast<to = 4>(h)
        }""",
        26,
        steps=np.int8([1, 2]),
        step=np.float16(0.5),
    )
    results = fed(sd.onnx.InferenceSession(model), [X[None], np.ones(3, "f4")])
    assert [y.dtype.str[1:] for y in results] == ["f4", "f2", "f4", "f2", "f4", "f2", "u2"]
    np.testing.assert_array_equal(results[-1][0], abs(X).view("u2"))


def test_mixed_types_are_refused():
    model = model_of("g (float16[3] x, float[3] z) => (float[3] y) { h = Abs(x) y = Add(h, z) }")
    with pytest.raises(sd.DTypeError, match="float16 and float32"):
        fed(sd.onnx.InferenceSession(model), [X, normal(3)])


def test_bfloat16_keeps_its_digits_between_nodes():
    model = model_of(
        "g (bfloat16[2] x, bfloat16[2] z) => (bfloat16[2] y) { s = Add(x, z) y = Sub(s, z) }"
    )
    x, z = np.array([[1, -3], [4096, 4096]], ml_dtypes.bfloat16)
    assert_close(fed(sd.onnx.InferenceSession(model), [x, z]), [x], 0, 0)


@pytest.mark.parametrize("transform", [lambda f: f, sd.jit], ids=["eager", "jit"])
def test_gradients_of_a_written_out_norm(transform, tmp_path):
    x, w = (normal(2, 40) * 400).astype("f2"), normal(40, 40).astype("f2")
    source = model_of(
        """g (float16[2,40] x) => (float16[2,40] y) {
            square = Mul(x, x) mean = ReduceMean<axes = [1]>(square) size = Sqrt(mean)
            unit = Div(x, size) turned = Transpose(w) y = MatMul(unit, turned)
        }""",
        w=w,
    )
    model = sd.onnx.load(source)
    slopes = sd.grad(lambda params, x: sd.sum(model.apply(params, {"x": x})[0]), (0, 1))
    grads, dx = transform(slopes)(model.params, x)
    frozen_dx = transform(lambda x: slopes({}, x)[1])(x)
    wide_x, wide_w = (torch.tensor(a.astype("f8"), requires_grad=True) for a in (x, w))
    (wide_x / wide_x.square().mean(1, keepdim=True).sqrt() @ wide_w.T).sum().backward()
    expected = [each.grad.numpy().astype("f2") for each in (wide_w, wide_x, wide_x)]
    assert_close(list(map(np.asarray, (grads["w"], dx, frozen_dx))), expected, 2e-3, 1e-6)
    model.save(tmp_path / "m.onnx", grads)
    assert onnx.load(tmp_path / "m.onnx").graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
