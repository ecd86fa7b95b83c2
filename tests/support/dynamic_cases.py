"""Small models with named extents, for each ONNX operator whose work depends on a shape."""

import re
from typing import NamedTuple

import numpy as np
import onnx

from tests.support.onnx_models import model_of, normal

CONSTANTS = {}


def c(value, dtype=None):
    """The name of a new initializer. Python's floats become float32."""
    array = np.asarray(value, dtype)
    name = f"constant{len(CONSTANTS)}"
    CONSTANTS[name] = array.astype(np.float32) if array.dtype == np.float64 else array
    return name


def weights(*shape):
    return c(normal(*shape) / 2)


def levels(*shape):
    return c(np.random.default_rng(shape).integers(0, 100, shape), np.uint8)


class Case(NamedTuple):
    """The body's nodes are parted by semicolons, and its results are y, y1, y2 and so on."""

    inputs: str
    body: str
    opset: int = 21
    traces: int = 1  # The most that a stream of extents from 6 to 40 may take.

    def model(self):
        results = dict.fromkeys(re.findall(r"\by\d?\b", self.body))
        body = self.body.replace(";", "\n")
        used = {name: CONSTANTS[name] for name in re.findall(r"constant\d+", body)}
        text = f"g ({self.inputs}) => ({', '.join(results)}) {{ {body} }}"
        return model_of(text, self.opset, **used)


def names_in(model):
    shapes = [x.type.tensor_type.shape.dim for x in model.graph.input]
    return sorted({extent.dim_param for shape in shapes for extent in shape} - {""})


def feeds_for(model, extents, rng):
    """Integers are from 1 to 4, so they serve as indices and as lengths."""
    arrays = []
    for x in model.graph.input:
        declared = x.type.tensor_type
        shape = [extents[n.dim_param] if n.dim_param else n.dim_value for n in declared.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        values = rng.integers(1, 5, shape) if dtype.kind in "iu" else rng.standard_normal(shape)
        arrays.append(np.asarray(values > 0 if dtype.kind == "b" else values, dtype))
    return arrays


IMAGE, TOKENS, MATRIX = "float[n, 4, h, w] x", "float[n, t, 8] x", "float[h, w] x"
SIGNAL, STEPS, BYTES = "float[n, 4, t] x", "float[t, n, 8] x", "uint8[n, 4, h, w] x"
HEADS = "float[n, 4, t, 8] q, float[n, 2, t, 8] k, float[n, 2, t, 8] v"
PAST = "float[n, 2, p, 8] pk, float[n, 2, p, 8] pv"
LENGTH = f"s = Shape(x); t = Gather(s, {c(1)}); ts = Unsqueeze(t, {c([0])})"
LAST = 2**63 - 1
SCALE, ZERO = c(0.05), c(3, np.uint8)
GIVEN, WANTED = f"{SCALE}, {ZERO}", f"{c(0.0137)}, {ZERO}"  # Levels that seldom give ties.


def _pool(op, options, results="y", traces=1):
    return Case(IMAGE, f"{results} = {op}<kernel_shape = [3, 2], {options}>(x)", traces=traces)


def _recurrent(op, gates, options="", more="", traces=1):
    ways = 2 if "bidirectional" in options else 1
    w, r, b = weights(ways, 5 * gates, 8), weights(ways, 5 * gates, 5), weights(ways, 10 * gates)
    inputs = f"{STEPS}, int32[n] lengths" if more else STEPS
    node = f"y, y1 = {op}<hidden_size = 5{options}>(x, {w}, {r}, {b}{more})"
    return Case(inputs, node, traces=traces)


ARRANGING = {
    **{
        f"Pad {mode}": Case(IMAGE, f'y = Pad<mode = "{mode}">(x, {c([0, 0, 2, -1, 0, 0, 3, 4])})')
        for mode in ("constant", "edge", "reflect", "wrap")
    },
    **{
        f"Pad {mode} to a multiple": Case(
            TOKENS,
            f"""{LENGTH}; minus = Neg(ts); rest = Mod(minus, {c([4])})
            pads = Concat<axis = 0>({c([0])}, rest)
            y = Pad<mode = "{mode}">(x, pads, , {c([1])})""",
        )
        for mode in ("constant", "reflect")
    },
    "Split evenly": Case(TOKENS, "y, y1 = Split<axis = 1, num_outputs = 2>(x)"),
    "Split by the shape": Case(
        TOKENS,
        f"""{LENGTH}; rest = Sub(ts, {c([2])}); parts = Concat<axis = 0>(rest, {c([2])})
        y, y1 = Split<axis = 1>(x, parts)""",
    ),
    "Slice": Case(IMAGE, f"y = Slice(x, {c([1, -4])}, {c([LAST, -1])}, {c([2, 3])}, {c([2, 1])})"),
    "Slice backward": Case(TOKENS, f"y = Slice(x, {c([-1])}, {c([-LAST])}, {c([1])}, {c([-2])})"),
    "Slice a table": Case(
        TOKENS, f"{LENGTH}; rows = Slice({weights(64, 8)}, {c([0])}, ts); y = Add(x, rows)"
    ),
    "Tile": Case(IMAGE, f"y = Tile(x, {c([2, 1, 1, 3])})"),
    "Tile by the shape": Case(MATRIX, f"s = Shape(x); y = Tile({weights(2, 3)}, s)"),
    "Expand": Case(TOKENS, f"s = Shape(x); y = Expand({weights(8)}, s)"),
    "Trilu": Case(MATRIX, f"y = Trilu(x, {c(1)}); y1 = Trilu<upper = 0>(x)"),
    "causal mask": Case(
        TOKENS,
        f"""{LENGTH}; square = Concat<axis = 0>(ts, ts)
        ones = ConstantOfShape<value = float[1] {{1}}>(square); y = Trilu(ones)""",
    ),
    "OneHot": Case("int64[n, t] x", f"y = OneHot(x, {c(6)}, {c([0.5, 2.0])})"),
    "OneHot by the shape": Case("int64[n, t] x", f"{LENGTH}; y = OneHot(x, t, {c([0.0, 1.0])})"),
    "EyeLike": Case(MATRIX, "y = EyeLike<k = 1>(x)"),
    "Range": Case(TOKENS, f"{LENGTH}; y = Range({c(1)}, t, {c(2)})"),
    "Range of floats": Case(
        TOKENS, f"{LENGTH}; end = Cast<to = 1>(t); y = Range({c(0.5)}, end, {c(0.25)})"
    ),
    "Flatten": Case(IMAGE, "y = Flatten<axis = 3>(x)"),
    "Reshape": Case(IMAGE, f"y = Reshape(x, {c([0, 2, -1])})"),
    "Squeeze": Case("float[n, 1, t] x", "y = Squeeze(x)"),
    "Concat": Case(f"{TOKENS}, float[n, p, 8] z", "y = Concat<axis = 1>(z, x, z)"),
    "DepthToSpace": Case(
        IMAGE, "y = DepthToSpace<blocksize = 2>(x); y1 = SpaceToDepth<blocksize = 2>(y)"
    ),
    "ReverseSequence": Case(f"{STEPS}, int64[n] lengths", "y = ReverseSequence(x, lengths)"),
    "CenterCropPad": Case(MATRIX, f"y = CenterCropPad(x, {c([4, 50])})"),
    "Gather": Case(f"{TOKENS}, int64[p] i", "y = Gather<axis = 1>(x, i)"),
    "Gather the last": Case(
        TOKENS, f"{LENGTH}; i = Sub(t, {c(1)}); y = Gather<axis = 1>(x, i); y1 = Gather(x, {c(-1)})"
    ),
    "GatherElements": Case(f"{TOKENS}, int64[n, p, 8] i", "y = GatherElements<axis = 1>(x, i)"),
    "GatherND": Case(f"{TOKENS}, int64[n, p, 1] i", "y = GatherND<batch_dims = 1>(x, i)"),
}

WINDOWS = {
    "Conv": Case(IMAGE, f"y = Conv<pads = [1, 1, 1, 1]>(x, {weights(8, 4, 3, 3)})"),
    "Conv SAME": Case(
        IMAGE, f'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, {weights(8, 4, 3, 3)})'
    ),
    "Conv depthwise": Case(
        IMAGE,
        f'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2], group = 4>(x, {weights(4, 1, 3, 3)})',
    ),
    "Conv dilated": Case(
        SIGNAL, f"y = Conv<dilations = [3], pads = [3, 3]>(x, {weights(8, 4, 3)})"
    ),
    **{
        f"ConvTranspose {name}": Case(
            IMAGE, f"y = ConvTranspose<{options}>(x, {weights(4, 2, k, k)})"
        )
        for name, k, options in [
            ("even", 4, "strides = [2, 2], pads = [1, 1, 1, 1]"),
            ("odd", 3, "strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]"),
            ("SAME", 3, 'strides = [2, 3], group = 2, auto_pad = "SAME_UPPER"'),
            ("dilated", 3, "strides = [2, 1], dilations = [2, 2]"),
        ]
    },
    "MaxPool": _pool("MaxPool", "strides = [2, 2], pads = [1, 0, 1, 1]"),
    "MaxPool SAME": _pool("MaxPool", 'strides = [2, 2], auto_pad = "SAME_UPPER"'),
    "MaxPool ceil_mode": _pool("MaxPool", "strides = [2, 2], ceil_mode = 1"),
    "MaxPool indices": _pool("MaxPool", "strides = [2, 1], storage_order = 1", "y, y1"),
    "AveragePool SAME": _pool("AveragePool", 'strides = [2, 3], auto_pad = "SAME_LOWER"'),
    "AveragePool ceil_mode": _pool(
        "AveragePool", "strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1"
    ),
    "LpPool": _pool("LpPool", "dilations = [2, 1]"),
    "global pooling": Case(IMAGE, "y = GlobalAveragePool(x); y1 = GlobalMaxPool(x)"),
    "MaxUnpool": Case(
        IMAGE,
        """z, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x); s = Shape(x)
        y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(z, i, s)""",
    ),
    "LRN": Case(IMAGE, "y = LRN<size = 3>(x)"),
}

REDUCING = {
    **{
        op: Case(TOKENS, f"y = {op}(x, {c([1])}); y1 = {op}<keepdims = 0>(x)")
        for op in ("ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp")
    },
    "ArgMax": Case(TOKENS, "y = ArgMax<axis = 1, select_last_index = 1>(x)"),
    "Softmax": Case(SIGNAL, "y = Softmax(x); y1 = LogSoftmax<axis = 0>(x); y2 = Hardmax(x)"),
    "CumSum": Case(TOKENS, f"y = CumSum(x, {c(1)})"),
    "CumSum exclusive": Case(SIGNAL, f"y = CumSum<exclusive = 1, reverse = 1>(x, {c(2)})"),
    "TopK": Case(SIGNAL, f"y, y1 = TopK(x, {c([3])})"),
    "TopK by the shape": Case(
        TOKENS, f"{LENGTH}; k = Min(ts, {c([20])}); y, y1 = TopK<axis = 1>(x, k)", traces=3
    ),
    "Einsum": Case(f"{TOKENS}, float[n, p, 8] z", 'y = Einsum<equation = "bid,bjd->bij">(x, z)'),
    "Einsum diagonal": Case("float[n, t, t] x", 'y = Einsum<equation = "...ii->...i">(x)'),
    "Gemm": Case(f"{MATRIX}, float[p, w] z", "y = Gemm<transB = 1, alpha = 0.5>(x, z)"),
    "BatchNormalization": Case(
        IMAGE,
        f"y = BatchNormalization(x, {weights(4)}, {weights(4)}, {weights(4)}, {c([2.0] * 4)})",
    ),
    "InstanceNormalization": Case(
        IMAGE, f"y = InstanceNormalization(x, {weights(4)}, {weights(4)})"
    ),
    "GroupNormalization": Case(
        IMAGE, f"y = GroupNormalization<num_groups = 2>(x, {weights(4)}, {weights(4)})"
    ),
    "LayerNormalization": Case(TOKENS, f"y, y1, y2 = LayerNormalization(x, {weights(8)})"),
    "RMSNormalization": Case(TOKENS, f"y = RMSNormalization(x, {weights(8)})", 23),
    "other normalisations": Case(
        IMAGE, "y = MeanVarianceNormalization(x); y1 = LpNormalization(x)"
    ),
    "cross entropy": Case(
        "float[n, 6, t] x, int64[n, t] labels",
        f"y = SoftmaxCrossEntropyLoss<ignore_index = 2>(x, labels, {c([1.0, 2, 3, 4, 5, 6])})",
    ),
}

ATTENDING = {
    "Attention": Case(HEADS, "y = Attention<is_causal = 1>(q, k, v)", 23),
    "Attention with a mask": Case(f"{HEADS}, float[t, t] m", "y = Attention(q, k, v, m)", 24),
    "Attention with a short mask": Case(
        f"{HEADS}, {PAST}, float[t, t] m", "y, y1, y2 = Attention(q, k, v, m, pk, pv)", 24
    ),
    "Attention with a cache": Case(
        f"{HEADS}, {PAST}", "y, y1, y2, y3 = Attention(q, k, v, , pk, pv)", 23
    ),
    "Attention with lengths": Case(
        f"{HEADS}, int64[n] lengths", "y = Attention(q, k, v, , , , lengths)", 24
    ),
    "RotaryEmbedding": Case(
        "float[n, 2, t, 8] x, int64[n, t] i",
        f"y = RotaryEmbedding(x, {weights(64, 4)}, {weights(64, 4)}, i)",
        23,
    ),
    "Microsoft's Attention": Case(
        f"{TOKENS}, int32[n] m",
        f"y = com.microsoft.Attention<num_heads = 2>(x, {weights(8, 24)}, {weights(24)}, m)",
    ),
    "Microsoft's Attention with a cache": Case(
        f"{TOKENS}, float[2, n, 2, p, 4] past",
        f"""y, y1 = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(
            x, {weights(8, 24)}, {weights(24)}, , past)""",
    ),
    "MultiHeadAttention": Case(
        f"{TOKENS}, float[n, 2, p, 4] pk, float[n, 2, p, 4] pv, int32[n] m",
        f"""y, y1, y2 = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(
            x, x, x, {weights(24)}, m, , pk, pv)""",
    ),
    "GroupQueryAttention": Case(
        "float[n, t, 64] x",
        f"""t = Shape<start = 1, end = 2>(x); total = Cast<to = 6>(t); n = Shape<end = 1>(x)
        end = Sub(total, {c(1, np.int32)}); last = Expand(end, n)
        y, y1, y2 = com.microsoft.GroupQueryAttention<
            num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 4
        >(x, , , , , last, total, {weights(64, 8)}, {weights(64, 8)})""",
    ),
    "Microsoft's RotaryEmbedding": Case(
        f"{TOKENS}, int64[1] i",
        f"""y = com.microsoft.RotaryEmbedding<interleaved = 1>(
            x, i, {weights(64, 2)}, {weights(64, 2)})""",
    ),
    "simplified normalisations": Case(
        TOKENS,
        f"""y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, {weights(8)}, {weights(8)})
        y1 = SimplifiedLayerNormalization(x, {weights(8)})""",
    ),
    "EmbedLayerNormalization": Case(
        "int32[n, t] x",
        f"""y, y1 = com.microsoft.EmbedLayerNormalization(
            x, , {weights(6, 8)}, {weights(64, 8)}, , {weights(8)}, {weights(8)})""",
    ),
    "SkipLayerNormalization": Case(
        TOKENS, f"y = com.microsoft.SkipLayerNormalization(x, x, {weights(8)}, {weights(8)})"
    ),
}

LOOPING = {
    "RNN": _recurrent("RNN", 1, ', direction = "reverse"'),
    "GRU": _recurrent("GRU", 3, ", linear_before_reset = 1", ", lengths"),
    "LSTM": _recurrent("LSTM", 4, ', direction = "bidirectional"', traces=2),
    "Loop": Case(
        TOKENS,
        f"""{LENGTH}; start = ReduceSum<keepdims = 0>(x, {c([1])})
        y, y1 = Loop(t, , start) <body = step (int64 i, bool go, float[n, 8] a) => (
            bool on, float[n, 8] b, float[n, 8] out) {{
            on = Identity(go); row = Gather<axis = 1>(x, i); sum = Add(a, row)
            b = Tanh(sum); out = Neg(b)
        }}>""",
    ),
    "Loop without stacks": Case(
        TOKENS,
        f"""{LENGTH}; y = Loop(t, {c(True)}, x) <body = step (int64 i, bool go, float[n, t, 8] a)
            => (bool on, float[n, t, 8] b) {{ on = Less(i, {c(20)}); b = Sin(a) }}>""",
    ),
    **{
        f"Loop that stops by a shape from {where}": Case(
            TOKENS,
            f"""{LENGTH}; y = Loop("", {c(True)}) <body = step (int64 i, bool go) => (
                bool on, float[n, 8] row) {{
                row = Gather<axis = 1>(x, i); next = Add(i, {c(1)}); {test} }}>""",
            traces=99,  # The length of its stack is found by running its condition.
        )
        for where, test in [
            ("outside", "on = Less(next, t)"),
            ("inside", f"own = Shape(x); end = Gather(own, {c(1)}); on = Less(next, end)"),
        ]
    },
    "Scan": Case(
        f"float[n, 8] start, {TOKENS}",
        """y, y1 = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], body = step (float[n, 8] a, float[n, 8] row) => (
            float[n, 8] b, float[n, 8] out) { b = Add(a, row); out = Tanh(b) }>""",
    ),
    "Scan of opset 8": Case(
        f"float[n, 8] start, {TOKENS}",
        """y, y1 = Scan("", start, x) <num_scan_inputs = 1,
            body = step (float[8] a, float[8] row) => (float[8] b, float[8] out) {
            b = Add(a, row); out = Tanh(b) }>""",
        8,
    ),
    "If on a shape": Case(
        TOKENS,
        f"""{LENGTH}; long = Greater(t, {c(20)})
        y = If(long) <then_branch = a () => (float[n, 20, 8] cut) {{
            cut = Slice(x, {c([0])}, {c([20])}, {c([1])})
        }}, else_branch = b () => (float[n, t, 8] all) {{ all = Neg(x) }}>""",
        traces=2,
    ),
    "If on the data": Case(
        f"{TOKENS}, float z",
        f"""up = Greater(z, {c(0.0)})
        y = If(up) <then_branch = a () => (float[n, t, 8] u) {{ u = Softmax<axis = 1>(x) }},
            else_branch = b () => (float[n, t, 8] v) {{ v = Neg(x) }}>""",
    ),
}

SAMPLING = {
    **{
        f"GridSample {name}": Case(
            f"{IMAGE}, float[n, t, p, 2] grid", f"y = GridSample<{options}>(x, grid)"
        )
        for name, options in [
            ("linear", 'mode = "linear"'),
            ("border", 'mode = "nearest", padding_mode = "border", align_corners = 1'),
            ("reflection", 'mode = "linear", padding_mode = "reflection"'),
        ]
    },
    "AffineGrid": Case(f"{IMAGE}, float[n, 2, 3] theta", "s = Shape(x); y = AffineGrid(theta, s)"),
    "RoiAlign": Case(
        f"{IMAGE}, float[p, 2] corner, int64[p] i",
        f"""far = Add(corner, {c(5.0)}); boxes = Concat<axis = 1>(corner, far)
        y = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = 2>(x, boxes, i)""",
    ),
    "DeformConv": Case(
        f"{IMAGE}, float[n, 18, h, w] offsets",
        f"y = DeformConv<pads = [1, 1, 1, 1]>(x, {weights(2, 4, 3, 3)}, offsets)",
    ),
    "Resize to another's size": Case(
        f"{IMAGE}, float[n, 4, t, p] like",
        's = Shape(like); y = Resize<mode = "linear">(x, , , s)',
        traces=4,
    ),
    "Upsample by a ratio of extents": Case(
        IMAGE,
        f"""s = Shape(x); old = Cast<to = 1>(s); new = Add(old, {c([0.0, 0, 3, 7])})
        by = Div(new, old); y = Upsample(x, by)""",
        9,
    ),
}

QUANTISED = {
    "QuantizeLinear": Case(
        IMAGE,
        f"y = QuantizeLinear(x, {SCALE}, {ZERO}); y1 = DequantizeLinear(y, {SCALE}, {ZERO})",
    ),
    "MatMulInteger": Case(
        TOKENS,
        f"""q, y1, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, {levels(8, 5)}, zero, {ZERO})""",
    ),
    "QLinearMatMul": Case(
        "uint8[n, t, 8] x",
        f"y = QLinearMatMul(x, {GIVEN}, {levels(8, 5)}, {GIVEN}, {WANTED})",
    ),
    "ConvInteger": Case(
        BYTES, f"y = ConvInteger<pads = [1, 1, 1, 1]>(x, {levels(5, 4, 3, 3)}, {ZERO})"
    ),
    "QLinearGlobalAveragePool": Case(
        BYTES,
        f"y = com.microsoft.QLinearGlobalAveragePool(x, {GIVEN}, {WANTED})",
    ),
    "DynamicQuantizeMatMul": Case(
        TOKENS, f"y = com.microsoft.DynamicQuantizeMatMul(x, {levels(8, 5)}, {SCALE}, {ZERO})"
    ),
}

# A host step parts these into two segments, and each is traced once.
BREAKING = {
    "NonZero": Case(
        MATRIX,
        f"""up = Greater(x, {c(0.0)}); found = NonZero(up); i = Transpose(found)
        picked = GatherND(x, i); y = Sqrt(picked)""",
        traces=2,
    ),
    "Compress": Case(
        MATRIX,
        f"""first = Gather<axis = 1>(x, {c(0)}); up = Greater(first, {c(-1.5)})
        kept = Compress<axis = 0>(x, up); y = Softmax<axis = 0>(kept)""",
        traces=2,
    ),
    "NonMaxSuppression": Case(
        "float[1, t, 4] boxes, float[1, 2, t] x",
        f"""scores = Sigmoid(x); kept = NonMaxSuppression(boxes, scores, {c([100])}, {c([0.3])})
        i = Gather<axis = 1>(kept, {c(2)}); y = Gather<axis = 1>(boxes, i)""",
        traces=2,
    ),
    "STFT": Case(
        "float[n, t, 1] x",
        f"""z = Tanh(x); spectrum = STFT(z, {c(1)}, {weights(4)})
        y = ReduceSumSquare(spectrum, {c([3])})""",
        traces=2,
    ),
    "a length from the data": Case(
        "int64[t] x",
        f"total = ReduceSum<keepdims = 0>(x); i = Range({c(0)}, total, {c(1)}); y = Mul(i, i)",
        traces=2,
    ),
}

CASES = ARRANGING | WINDOWS | REDUCING | ATTENDING | LOOPING | SAMPLING | QUANTISED | BREAKING
