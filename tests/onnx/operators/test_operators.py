"""What the node cases leave out: older opsets, long sequences, and onnxruntime's own operators."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import quantization

import strida as sd
from tests.support.onnx_models import assert_agrees, fed, in_onnxruntime, model_of, normal, single

X = normal(2, 4, 5, 6)
OLDER = [
    (7, "Softmax<axis = 2>(x)"),
    (11, "LogSoftmax(x)"),
    (11, "Hardmax<axis = -2>(x)"),
    (7, "Clip<min = -0.5, max = 0.25>(x)"),
    (9, "Slice<starts = [1, -3], ends = [9, -1], axes = [1, 3]>(x)"),
    (9, "Pad<pads = [0, 0, 1, -1, 0, 1, 2, 3], value = 1.5>(x)"),
    (9, 'Pad<pads = [0, 0, 1, 2, 0, 0, 2, 3], mode = "reflect">(x)'),
    (11, "ReduceSum<axes = [1, -1], keepdims = 0>(x)"),
    (11, "Unsqueeze<axes = [0, -1]>(x)"),
    (7, "Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
    (9, 'Upsample<mode = "linear">(x, up)'),
    (10, "Resize(x, down)"),
    (10, 'Resize<mode = "linear">(x, down)'),
    (11, 'Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, none, up)'),
    (13, 'Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(x, , down)'),
    (13, 'Resize<mode = "linear">(x, , same)'),
    (7, "Elu<alpha = 0.7>(x)"),
    (9, "MeanVarianceNormalization(x)"),
    (7, 'AveragePool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)'),
    (11, 'ConvTranspose<strides = [2, 3], group = 2, auto_pad = "SAME_UPPER">(x, w)'),
    (11, "ConvTranspose<strides = [2, 2], dilations = [2, 1], pads = [0, 1, 2, 1]>(x, w)"),
    (7, "LRN<size = 3, alpha = 0.5, beta = 0.6>(x)"),
    (12, 'Einsum<equation = "n...hw,n...hv,n...hw">(x, x, x)'),
    (17, "com.microsoft.FastGelu(x, bias)"),
    (17, "com.microsoft.QuickGelu(x)"),
]


@pytest.mark.parametrize(("opset", "node"), OLDER)
def test_single_nodes(opset, node):
    scales = {"up": [1, 1, 2, 1.7], "down": [1, 1, 0.7, 0.5], "none": []}
    scales["same"] = [1, 1, 1.05, 1.05]
    constants = {name: np.float32(value) for name, value in scales.items()}
    assert_agrees(
        single(node, opset, "float[] x", w=normal(4, 2, 3, 3), bias=normal(6), **constants), [X]
    )


@pytest.mark.parametrize(("length", "batch"), [(3, 15), (43, 3)])
@pytest.mark.parametrize(
    ("op", "gates", "options", "more"),
    [
        ("RNN", 1, ', activations = ["Relu", "LeakyRelu"], activation_alpha = [0.2]', ""),
        ("GRU", 3, ", linear_before_reset = 1", ""),
        ("GRU", 3, ", clip = 0.8", ""),
        ("LSTM", 4, "", ", h0, peepholes"),
        ("LSTM", 4, ", input_forget = 1, clip = 1.5", ""),
    ],
)
@pytest.mark.slow
def test_recurrent_layers(op, gates, options, more, length, batch):
    shapes = {"wx": (2, gates * 5, 4), "wh": (2, gates * 5, 5), "bias": (2, gates * 10)}
    shapes |= {"h0": (2, batch, 5), "peepholes": (2, 15)}
    model = single(
        f'{op}<hidden_size=5, direction="bidirectional"{options}>(x, wx, wh, bias, n, h0{more})',
        14,
        "float[] x, int32[] n",
        "y, h, c" if op == "LSTM" else "y, h",
        **{name: normal(*shape) / 3 for name, shape in shapes.items()},
    )
    lengths = np.int32([length, 1, length - 1] * (batch // 3))
    assert_agrees(model, [normal(length, batch, 4), lengths])


@pytest.mark.parametrize("options", ["", ", unidirectional = 1", ", scale = 0.3"])
def test_attention(options):
    node = f"com.microsoft.Attention<num_heads = 2{options}>(x, weights, bias, mask)"
    model = single(node, 17, "float[] x, int32[] mask", weights=normal(8, 24), bias=normal(24))
    masks = [[5, 3], [5, 4, 0, 0], [[1] * 5, [1, 1, 0, 1, 0]], np.tril(np.ones((2, 5, 5)))]
    assert_agrees(model, *([normal(2, 5, 8) / 2, np.int32(mask)] for mask in masks))


def test_attention_with_a_past():
    node = "com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, weights, bias, , past)"
    model = single(
        node, 17, "float[] x, float[] past", "y, now", weights=normal(8, 24), bias=normal(24)
    )
    assert_agrees(model, [normal(2, 3, 8) / 2, normal(2, 2, 2, 6, 4)])


def test_embedding_and_skip_normalisation():
    shapes = {"words": (9, 8), "places": (6, 8), "parts": (2, 8), "gamma": (8,)}
    model = model_of(
        """g (int32[2,4] ids, int32[2,4] mask) => (float[] y, float[] sum, int32[] ends) {
            e, ends = com.microsoft.EmbedLayerNormalization(
                ids, mask, words, places, parts, gamma, gamma, mask)
            skip = Tanh(e)
            y, , , sum = com.microsoft.SkipLayerNormalization(e, skip, gamma, gamma, gamma)
        }""",
        **{name: normal(*shape) for name, shape in shapes.items()},
    )
    assert_agrees(
        model, [np.int32([[1, 8, 0, 3], [2, 2, 7, 0]]), np.int32([[1] * 4, [1, 1, 0, 0]])]
    )


def test_quantising_zeros_by_their_range():
    text = "g (float[] x) => (uint8[] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    assert_agrees(model_of(text), [X * 0], [X], [abs(X)])


@pytest.mark.parametrize(
    ("node", "dtype", "shape"),
    [
        ("DynamicQuantizeLinear(x)", "float32", (0, 4)),
        ("QuantizeLinear(x, scale, zero)", "float32", (0, 4)),
        ("DequantizeLinear(x, scale, zero)", "uint8", (0, 4)),
        ("MatMulInteger(x, table, zero, zero)", "uint8", (0, 3)),
        ("QLinearMatMul(x, scale, zero, table, scale, zero, scale, zero)", "uint8", (0, 3)),
        ("ConvInteger(x, taps, zero)", "uint8", (0, 3, 4)),
        ("QLinearConv(x, scale, zero, taps, scale, zero, scale, zero)", "uint8", (0, 3, 4)),
        ("com.microsoft.DynamicQuantizeMatMul(x, table, scale, zero)", "float32", (2, 0, 3)),
        ("com.microsoft.QGemm(x, scale, zero, table, scale, zero)", "uint8", (0, 3)),
        ("com.microsoft.QLinearAdd(x, scale, zero, x, scale, zero, scale)", "uint8", (0, 4)),
        ("com.microsoft.QLinearSoftmax<opset = 13>(x, scale, zero, scale, zero)", "uint8", (0, 4)),
        ("com.microsoft.QLinearGlobalAveragePool(x, scale, zero, scale)", "uint8", (0, 4, 1)),
    ],
)
def test_quantised_batches_without_rows(node, dtype, shape):
    constants = {"scale": np.float32(0.1), "zero": np.uint8(3)}
    constants |= {"table": np.ones((3, 4), "u1"), "taps": np.ones((4, 3, 2), "u1")}
    model = single(node, 17, f"{dtype.removesuffix('32')}[] x", **constants)
    session = sd.onnx.InferenceSession(model)
    (empty,) = fed(session, [np.zeros(shape, dtype)])
    (full,) = fed(session, [np.ones([size or 7 for size in shape], dtype)])
    assert empty.dtype == full.dtype
    assert empty.shape == tuple(0 if size == 7 else size for size in full.shape)


@pytest.mark.parametrize("layer", ["Gemm(x, matrix, low)", "Conv(x, taps)"])
@pytest.mark.parametrize(
    "activation",
    [
        "Clip(h, low, high)",
        "Elu<alpha = 0.6>(h)",
        "HardSigmoid(h)",
        "HardSigmoid<alpha = 0.3, beta = 0.1>(h)",
        "LeakyRelu(h)",
        "ParametricSoftplus<alpha = 0.6, beta = 1.5>(h)",
        "ScaledTanh<alpha = 0.6, beta = 1.5>(h)",
        "Selu(h)",
        "Selu<alpha = 0.6, gamma = 1.5>(h)",
        "Softplus(h)",
        "Softsign(h)",
        "ThresholdedRelu<alpha = 0.4>(h)",
    ],
)
def test_fused_activations(layer, activation):
    """The fused node is written as onnxruntime's optimiser would, and equals the two nodes."""
    x = normal(3, 4) if layer.startswith("Gemm") else normal(2, 4, 3, 3)
    constants = {"matrix": normal(4, 5), "taps": normal(5, 4, 1, 1)}
    constants |= {"low": np.float32(-1), "high": np.float32(0.5)}
    text = f"g (float[] x) => (float[] y) {{ h = {layer} y = {activation} }}"
    model = model_of(text, 17 if "Clip" in activation else 9, **constants)  # Two ended with 9.
    wanted, (first, second) = in_onnxruntime(model, x), model.graph.node
    given = {each.name: each.f for each in second.attribute}
    given = {"alpha": -1.0, "beta": 0.5} if second.op_type == "Clip" else given
    options = {f"activation_{name}": value for name, value in given.items()}
    if first.op_type == "Conv" and given:
        options = {"activation_params": list(given.values())}
    options |= {"activation": second.op_type, "domain": "com.microsoft"}
    fused = onnx.helper.make_node(f"Fused{first.op_type}", first.input, ["y"], **options)
    del model.graph.node[:]
    model.graph.node.append(fused)
    np.testing.assert_allclose(fed(sd.onnx.InferenceSession(model), [x]), wanted, 1e-5, 1e-5)


def test_a_backward_slice_to_the_largest_integer_is_empty():
    for end in (2**31 - 1, 2**63 - 1):
        model = single("Slice(x, back, end, back, back)", 13, "float[] x", back=[-1], end=[end])
        assert fed(sd.onnx.InferenceSession(model), [X])[0].shape == (2, 4, 5, 0)


def test_regions_with_as_many_points_as_pixels():
    node = "RoiAlign<output_height = 2, output_width = 3>(x, regions, samples)"
    regions = np.float32([[0, 0, 5, 4], [1.5, 0.2, 2.5, 3], [-3, -2, 9, 9]])
    assert_agrees(single(node, 16, "float[] x", regions=regions, samples=[0, 1, 1]), [X])


def test_stft_without_window_or_length_takes_the_whole_signal():
    x = normal(2, 16, 1)
    model = single("STFT(x, step)", 17, "float[2, 16, 1] x", step=np.int64(4))
    (y,) = fed(sd.onnx.InferenceSession(model), [x])
    spectrum = np.fft.rfft(x[:, None, :, 0])
    np.testing.assert_allclose(y, np.stack([spectrum.real, spectrum.imag], -1), atol=1e-5)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Resize(x)", "either scales or sizes"),
        ('Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, , up)', "needs a roi"),
        ("com.microsoft.EmbedLayerNormalization(ids, ids, x, x, , up, up)", "no segment_embedding"),
    ],
)
def test_an_optional_input_that_is_needed_is_named(node, message):
    model = single(node, 17, "float[2, 2] x", up=np.float32([2, 2]), ids=np.int32([[0, 1]]))
    with pytest.raises(sd.ModelError, match=message):
        fed(sd.onnx.InferenceSession(model), [normal(2, 2)])


def test_halves_do_not_overflow_within_a_node():
    text = "g (float16[] x) => (float16[] y) { y = %s }"
    assert_agrees(model_of(text % "Softmax(x)"), [np.zeros((1, 70000), "f2")])
    assert_agrees(
        model_of(text % "Gemm<transB = 1, alpha = 0.001>(x, x)"), [np.full((1, 8), 100, "f2")]
    )


def test_negative_powers_of_integers():
    model = model_of("g (int64[] x, int64[] p) => (int64[] y) { y = Pow(x, p) }")
    assert_agrees(model, [np.array([2, 1, -1, -1, 3]), np.array([-1, -2, -3, -2, 4])])


NETWORK = model_of(
    """g (float[2,4,5,6] x) => (float[2,3] y, float[2,1,1,4] states) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = Relu(a)
        c = Sigmoid(x)
        d = Add(b, c)
        e = Concat<axis = 1>(d, c)
        f = GlobalAveragePool(e)
        g = Flatten(f)
        h = Gemm<transB = 1>(g, dense, bias)
        y = Softmax(h)
        steps = Unsqueeze(g, one)
        states = LSTM<hidden_size = 4>(steps, wx, wh)
    }""",
    w=normal(4, 4, 3, 3) / 6,
    dense=normal(3, 8),
    bias=normal(3),
    one=[1],
    wx=normal(1, 16, 8) / 3,
    wh=normal(1, 16, 4) / 3,
)


@pytest.mark.parametrize("tool", ["static", "dynamic", "optimiser"])
def test_what_onnxruntimes_tools_write(tool, tmp_path):
    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": X}])

        def get_next(self):
            return next(self.left, None)

    onnx.save(NETWORK, source := tmp_path / "source.onnx")
    made, options = tmp_path / "made.onnx", ort.SessionOptions()
    if tool == "static":
        quantization.quantize_static(source, made, Samples(), quantization.QuantFormat.QOperator)
    elif tool == "dynamic":
        quantization.quantize_dynamic(source, made, weight_type=quantization.QuantType.QUInt8)
    else:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(made)
        ort.InferenceSession(source, options)
    assert any(node.domain == "com.microsoft" for node in onnx.load(made).graph.node)
    results = fed(sd.onnx.InferenceSession(made), [X])
    for pair in zip(results, in_onnxruntime(made.read_bytes(), X), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5 if tool == "optimiser" else 0.02)
