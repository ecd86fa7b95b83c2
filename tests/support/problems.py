"""Random pooling problems, each made from one number, and their comparison with the reference."""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np

import strida as sd
from strida.backends.cpu.device import CpuDevice
from strida.backends.cpu.kernels import kernel_for
from strida.core import dtypes
from strida.core.pool_config import AdaptiveConfig
from strida.core.spec import Spec, Strided
from strida.ops.pooling.attributes import Pooling
from strida.ops.pooling.unpool import Unpooling
from strida.runtime.program import Program
from tests.support.guarded import FILLER, guarded, guarded_bytes

LAYOUTS = [
    "NCHW",
    "NCHW",
    "NHWC",
    "NHWC",
    "HWC",
    "HWC",
    "HW",
    "NCL",
    "NLC",
    "L",
    "NCDHW",
    "NDHWC",
    "DHW",
    "WHCN",
    "HCW",
]
CHANNELS = [1, 2, 3, 3, 3, 4, 5, 8, 12, 16, 19, 64, 70]
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}
MOST_REFERENCE_TAPS = 1_500_000


@functools.cache
def device_for(target):
    """Its three threads share out the chunks, however many cores there are."""
    return CpuDevice(threads=3, fixed_target=target)


def run_launches(launches, arrays, device):
    if launches and launches[0].workspace_bytes:
        arrays = [*arrays, guarded_bytes(launches[0].workspace_bytes, True)]
    device.load(Program.of_launches(launches, list(map(Strided.of, arrays))))(tuple(arrays))


@dataclass
class Problem:
    operator: str
    attributes: object
    inputs: list
    outputs: list
    output_memory: list

    def __repr__(self):
        arrays = [Strided.of(array) for array in self.inputs + self.outputs]
        return f"{self.operator} {self.attributes} {arrays}"

    def strided(self):
        return [[Strided.of(array) for array in arrays] for arrays in (self.inputs, self.outputs)]

    def launches(self, target):
        return kernel_for(self.operator).plan(target, *self.strided(), self.attributes)

    def run(self, target):
        run_launches(self.launches(target), self.inputs + self.outputs, device_for(target))

    def check(self):
        """Compare the outputs with the reference, and see that the gaps in them are untouched."""
        expected = sd.ops.get(self.operator).reference(self.inputs, self.attributes)
        for output, wanted, memory in zip(self.outputs, expected, self.output_memory, strict=True):
            self._compare(output, wanted)
            output.view(f"u{output.itemsize}")[...] = int.from_bytes([FILLER] * output.itemsize)
            assert (memory == FILLER).all(), f"stray write: {self}"

    def _compare(self, output, wanted):
        moves_only = self.operator == "max_unpool" or self.operator.endswith(
            ("max_pool", "min_pool", "median_pool", "mode_pool")
        )
        moves_only |= self.operator == "filter" and self.attributes.selects
        if not dtypes.is_float(output.dtype):
            np.testing.assert_array_equal(output, wanted, err_msg=repr(self))
            return
        output, wanted = output.astype(np.float64), wanted.astype(np.float64)
        tolerance = 0 if moves_only else TOLERANCES[self.outputs[0].dtype.name]
        # Sums cancel, so an error is measured against the largest of them.
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(output, wanted, 0, tolerance * scale, err_msg=repr(self))


def named_type(name):
    return sd.bfloat16 if name == "bfloat16" else np.dtype(name)


def random_problem(number, backward):
    rng = random.Random(f"{number} {backward}")
    pooling, shape = _fitting_pooling(rng)
    names = dtypes.ORDERED if pooling.selects else dtypes.NUMBERS
    dtype = named_type(rng.choice([*names, *["float32"] * 8, *["uint8"] * (1 if backward else 4)]))
    x = random_values(rng, shape, dtype)
    adaptive = isinstance(pooling.config, AdaptiveConfig)
    if not adaptive and rng.random() < 0.25:
        pooling = pooling._replace(nodata=_with_missing_elements(rng, x))
    operator = f"{'adaptive_' * adaptive}{pooling.reducer}_pool"
    if not backward:
        pooling = pooling._replace(return_indices=pooling.selects and rng.random() < 0.4)
        return placed(rng, operator, pooling, [x])
    dy_type = dtype if dtypes.is_float(dtype) else named_type(rng.choice(dtypes.FLOATS))
    dy = random_values(rng, pooling.geometry(shape).output_shape, dy_type)
    return placed(rng, f"{operator}_grad", pooling, [x, dy])


def random_sorting(number, most_taps=400):
    """Median or mode pooling, or the median's gradient."""
    rng, reducer = random.Random(number), ("median", "mode", "median")[number % 3]
    while True:
        pooling, shape = _fitting_pooling(rng)
        geometry = pooling.geometry(shape)
        is_small = geometry.volume <= most_taps and math.prod(shape) < 40_000
        if is_small and not isinstance(pooling.config, AdaptiveConfig):
            break
    names = [*(dtypes.ORDERED if reducer == "mode" else dtypes.NUMBERS), *["uint8", "float32"] * 2]
    x, pooling = (
        random_values(rng, shape, named_type(rng.choice(names))),
        Pooling(reducer, pooling.config),
    )
    if rng.random() < 0.2:
        x[...] = np.sort(x, axis=None).reshape(shape)  # In regions, as labels are.
    if rng.random() < 0.3:
        pooling = pooling._replace(nodata=_with_missing_elements(rng, x))
    problem = placed(rng, f"{reducer}_pool", pooling, [x])
    if number % 9:
        return problem
    (y,) = sd.ops.get("median_pool").reference(problem.inputs, pooling)
    dy = random_values(rng, y.shape, named_type(rng.choice(dtypes.FLOATS)))
    gradient = placed(rng, "median_pool_grad", pooling, [x, dy, y])
    gradient.inputs[::2] = problem.inputs[0], y  # Placing may have repeated their values.
    return gradient


def random_sliding_median(number):
    """Rows that are made in groups, in heights that leave every remainder."""
    rng = random.Random(number)
    layout = rng.choice(["HW", "HWC", "HWC", "NCHW", "DHW"])
    window = (1, rng.choice([2, 3, 3, 3, 5]), rng.choice([1, 2, 3, 3, 4]))
    padding = ((0, 0), *((rng.randrange(side), rng.randrange(side)) for side in window[1:]))
    stride, spatial = (1, 1, rng.choice([1, 1, 2])), slice(0 if "D" in layout else 1, None)
    config = sd.PoolConfig(
        window[spatial], stride=stride[spatial], padding=padding[spatial], layout=layout
    )
    sizes = {"H": window[1] + number % 23, "W": rng.choice([4, 9, 70, 200]), "N": 2, "D": 2}
    shape = tuple(sizes.get(letter) or rng.choice([1, 2, 3, 19]) for letter in layout)
    x = random_values(rng, shape, named_type(rng.choice(["uint8", "int16", "float32"])))
    return placed(rng, "median_pool", Pooling("median", config), [x])


def random_unpooling(number):
    rng = random.Random(number)
    layout = rng.choice(LAYOUTS)
    sizes = {"N": rng.randint(1, 3), "C": rng.choice([1, 3, 20])}
    shape = tuple(sizes.get(letter) or rng.randint(1, 6) for letter in layout)
    output_size = tuple(rng.randint(1, 30) for letter in layout if letter in "DHWL")
    index_type = np.dtype(rng.choice(["int64", "int64", "int32", "uint16", "uint64", "int8"]))
    stop = min(math.prod(output_size), np.iinfo(index_type).max)
    indices = np.random.default_rng(number).integers(
        -(index_type.kind == "i"), stop, shape, index_type
    )
    y = random_values(rng, shape, named_type(rng.choice(dtypes.ORDERED)))
    return placed(rng, "max_unpool", Unpooling(output_size, layout), [y, indices], True)


def placed(rng, operator, attributes, values, dense_outputs=False):
    """The problem with its arrays in guarded memory, mostly in one order, sometimes with gaps."""
    order = list(range(values[0].ndim))
    if rng.random() < 0.15:
        rng.shuffle(order)
    inputs = []
    for value in values:
        array, _ = random_place(rng, Spec(value.shape, value.dtype), order, may_repeat=True)
        array[...] = value
        inputs.append(array)
    specs = sd.ops.get(operator).infer([Spec(v.shape, v.dtype) for v in values], attributes)
    if dense_outputs or operator.endswith("_grad"):  # These operators take no `out`.
        dense = [Strided.dense(spec, Strided.of(inputs[0]).memory_order()) for spec in specs]
        places = [guarded(*output, at_end=rng.random() < 0.5) for output in dense]
    else:
        places = [random_place(rng, spec, order, may_repeat=False) for spec in specs]
    return Problem(operator, attributes, inputs, *map(list, zip(*places, strict=True)))


def random_place(rng, spec, order, may_repeat):
    is_plain = rng.random() < 0.7
    if not is_plain and rng.random() < 0.2:
        order = rng.sample(order, len(order))
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        factor = 1 if is_plain else rng.choice([1, 1, 1, 1, -1, -1, 2, 3, *[0] * may_repeat])
        strides[axis] = step * factor
        step = step * (abs(factor) or 1) * spec.shape[axis] + (not is_plain and rng.random() < 0.3)
    return guarded(spec.shape, spec.dtype, strides, at_end=rng.random() < 0.5)


def _fitting_pooling(rng):
    while True:
        layout = rng.choice(LAYOUTS)
        rank = sum(letter in "DHWL" for letter in layout)
        longest = [[9, 70, 700, 9000], [7, 20, 70, 300], [5, 12, 40]][rank - 1]
        sizes = {"N": rng.randint(1, 3), "C": rng.choice(CHANNELS)}
        shape = tuple(sizes.get(letter) or rng.randint(1, rng.choice(longest)) for letter in layout)
        pooling = _random_pooling(rng, layout, shape)
        try:
            geometry = pooling.geometry(shape)
        except sd.ShapeError:
            continue
        if (
            max(math.prod(geometry.output_shape) * geometry.volume, math.prod(shape))
            <= MOST_REFERENCE_TAPS
        ):
            return pooling, shape


def _random_pooling(rng, layout, shape):
    sizes = [size for size, letter in zip(shape, layout, strict=True) if letter in "DHWL"]
    if rng.random() < 0.15:
        outputs = tuple(rng.choice([1, 2, 3, 7, size + 2]) for size in sizes)
        config = AdaptiveConfig(rng.choice([1, outputs]), layout)
        return Pooling(rng.choice(["max", "avg"]), config, ties=_ties(rng))
    widths = rng.choice([[2, 3], [1, 2, 3, 4, 5], [1, 3, 7, 9, 13], [1, 10, 17, 22, 40]])
    steps = rng.choice([[1], [1], [2], [1, 2, 3, 4], [1, 5, 8, 21], [5, 7]])
    window = [rng.choice(widths) for _ in sizes]
    uneven = [(rng.randrange(width), rng.randrange(width)) for width in window]
    config = sd.PoolConfig(
        window,
        stride=[rng.choice(steps) for _ in sizes],
        padding=rng.choice([0, "same", uneven]),
        dilation=[rng.choice([1] * 8 + [2, 3]) for _ in sizes],
        ceil_mode=rng.random() < 0.3,
        layout=layout,
    )
    return Pooling(
        rng.choice(["max", "max", "max", "min", "avg", "avg", "avg", "sum", "lp"]),
        config,
        ties=_ties(rng),
        count_include_pad=rng.random() < 0.5,
        p=rng.choice([1.0, 2.0, 2.0, 3.0, 0.7, 2.5, 30.0, math.inf]),
    )


def _ties(rng):
    return rng.choice(["first", "first", "all", "split"])


def random_values(rng, shape, dtype):
    """Often with ties and with the ends of the type's range; for floats, NaN and infinity."""
    generator = np.random.default_rng(rng.getrandbits(32))
    if dtype.kind == "b":
        return generator.random(shape) < 0.3
    if not dtypes.is_float(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if rng.random() < 0.5:
            return generator.integers(low, high, shape, dtype, endpoint=True)
        return generator.choice(
            np.array(rng.sample([low, high, high - 1, 0, 1, 2], 3), dtype), shape
        )
    values = (
        generator.normal(size=shape) if rng.random() < 0.5 else generator.integers(-3, 3, shape)
    )
    values = values.astype(dtype)
    for special in (math.nan, math.inf, -math.inf):
        values[generator.random(shape) < rng.choice([0] * 8 + [0.002, 0.05, 0.9])] = special
    return values


def _with_missing_elements(rng, x):
    nodata = math.nan if dtypes.is_float(x.dtype) and rng.random() < 0.5 else rng.choice([0, 1])
    generator = np.random.default_rng(rng.getrandbits(32))
    x[generator.random(x.shape) < rng.choice([0.1, 0.9])] = nodata
    return nodata
