"""Random ONNX networks with named extents. No layer magnifies rounding errors much."""

import numpy as np

from tests.support.onnx_models import model_of

LAST = 2**63 - 1


class Network:
    """Its inputs are x, a mask m that broadcasts against x, and for tokens a memory z."""

    def __init__(self, rng, inputs, channels):
        self.rng, self.inputs, self.channels = rng, inputs, channels
        self.lines, self.constants = [], {}
        self.value = self.node("Mul", "x", "m")

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weights(self, *shape, fan_in=1):
        return (self.rng.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)

    def node(self, op, *inputs, **attributes):
        """An input is a value's name, or else a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        written = ", ".join(f"{key} = {value!r}" for key, value in attributes.items())
        options = f"<{written}>".replace("'", '"') if written else ""
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {op}{options}({', '.join(names)})")
        return name

    def apply(self, op, *others, **attributes):
        self.value = self.node(op, self.value, *others, **attributes)

    def extent(self, axis):
        """As a vector of one element."""
        return self.node("Gather", self.node("Shape", self.value), [axis])

    def _constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def model(self):
        body = "\n".join(self.lines)
        return model_of(f"g ({self.inputs}) => ({self.value}) {{ {body} }}", 19, **self.constants)


def activation(net):
    net.apply(net.pick("Relu", "Tanh", "Sigmoid", "HardSwish"))


def residual(net):
    net.apply("Add", net.node("Tanh", net.value))


# Layers for images of N, C, H, W


def conv(net):
    outputs, window, stride = net.pick(8, 16, 32), net.pick(1, 3, 3), net.pick(1, 1, 2)
    w = net.weights(outputs, net.channels, window, window, fan_in=net.channels * window**2)
    padding = net.pick({"pads": [window // 2] * 4}, {"auto_pad": "SAME_UPPER"})
    net.apply("Conv", w, net.weights(outputs), strides=[stride] * 2, **padding)
    net.channels = outputs


def depthwise(net):
    w = net.weights(net.channels, 1, 3, 3, fan_in=9)
    net.apply("Conv", w, group=net.channels, pads=[1] * 4, strides=[net.pick(1, 2)] * 2)


def transposed_conv(net):
    window = net.pick(2, 3, 4)
    w = net.weights(net.channels, 8, window, window, fan_in=net.channels * window)
    net.apply("ConvTranspose", w, strides=[2, 2], pads=[(window - 1) // 2] * 4)
    net.channels = 8


def pool(net):
    padding = net.pick({"pads": [1] * 4}, {"auto_pad": "SAME_LOWER"})
    net.apply(net.pick("MaxPool", "AveragePool"), kernel_shape=[3, 3], strides=[2, 2], **padding)


def resize(net):
    net.apply(
        "Resize", "", np.float32([1, 1, 2, net.pick(1, 2)]), mode=net.pick("nearest", "linear")
    )


def pad(net):
    net.apply("Pad", [0, 0, 1, 2, 0, 0, 0, 1], mode=net.pick("constant", "edge"))


def squeeze_and_excite(net):
    net.apply("Mul", net.node("Sigmoid", net.node("GlobalAveragePool", net.value)))


def instance_norm(net):
    weights = net.weights(net.channels), net.weights(net.channels)
    net.apply("InstanceNormalization", *weights, epsilon=0.1)


def swap_axes(net):
    net.apply("Transpose", perm=[0, 1, 3, 2])


def join_channels(net):
    net.apply("Concat", net.node("Neg", net.value), axis=1)
    net.channels *= 2


# Layers for tokens of N, T, C


def linear(net):
    outputs = net.pick(8, 24, 64)
    net.apply("MatMul", net.weights(net.channels, outputs, fan_in=net.channels))
    net.apply("Add", net.weights(outputs))
    net.channels = outputs


def layer_norm(net):
    net.apply("LayerNormalization", net.weights(net.channels), epsilon=0.1)


def _memory(net):
    return net.node("MatMul", "z", net.weights(8, net.channels, fan_in=8))


def attention(net):
    """With two heads, over itself or over the memory and itself."""
    width, memory = net.channels, net.pick(False, True)
    source = net.node("Concat", _memory(net), net.value, axis=1) if memory else net.value

    def heads(x, perm):
        return net.node("Transpose", net.node("Reshape", x, [0, 0, 2, width // 2]), perm=perm)

    scores = net.node("MatMul", heads(net.value, [0, 2, 1, 3]), heads(source, [0, 2, 3, 1]))
    weights = net.node("Softmax", net.node("Div", scores, np.float32(width)))
    net.value = net.node("MatMul", weights, heads(source, [0, 2, 1, 3]))
    net.apply("Transpose", perm=[0, 2, 1, 3])
    net.apply("Reshape", [0, 0, width])


def append_to_memory(net):
    net.value = net.node("Concat", _memory(net), net.value, axis=1)


def add_positions(net):
    steps = net.node("Range", 0, net.node("Squeeze", net.extent(1)), 1)
    table = net.weights(16, net.channels)
    net.apply("Add", net.node("Gather", table, net.node("Mod", steps, 16)))


def running_mean(net):
    net.apply("CumSum", 1)
    net.apply("Div", net.node("Cast", net.extent(1), to=1))


def centre(net):
    net.apply("Sub", net.node("ReduceMean", net.value, [1]))


def subsample(net):
    net.apply("Slice", *net.pick(([0], [LAST], [1], [2]), ([-1], [-LAST], [1], [-1])))


IMAGE_LAYERS = (
    conv, conv, depthwise, transposed_conv, pool, resize, pad, squeeze_and_excite, instance_norm,
    swap_axes, join_channels, activation, residual,
)  # fmt: skip
TOKEN_LAYERS = (
    linear, linear, layer_norm, attention, attention, append_to_memory, add_positions,
    running_mean, centre, subsample, activation, residual,
)  # fmt: skip


def images(rng, channels):
    return Network(rng, f"float[n, {channels}, h, w] x, float[n, 1, h, w] m", channels)


def tokens(rng, channels):
    return Network(rng, f"float[n, t, {channels}] x, float[n, t, 1] m, float[n, p, 8] z", channels)


def random_model(rng):
    is_image, is_wide = rng.random(2) < 0.5
    net = images(rng, 16 if is_wide else 3) if is_image else tokens(rng, 32 if is_wide else 8)
    for _ in range(rng.integers(2, 6)):
        net.pick(*(IMAGE_LAYERS if is_image else TOKEN_LAYERS))(net)
    return net.model()
