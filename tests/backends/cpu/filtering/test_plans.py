"""Each schedule against the NumPy reference, with every array beside a protected page."""

import math
import random

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.filtering import plans
from strida.core import dtypes
from strida.ops.filtering import MODES, Filtering, Window
from strida.ops.pooling.attributes import Pooling
from tests.support.effort import draws
from tests.support.emulator import run_as_neon
from tests.support.kernels import TARGETS, run_with_guarded_scratch
from tests.support.problems import named_type, placed, random_values

# For each schedule, the reducers that it is drawn with, and the range of a window's sides.
KINDS = {
    "Stages": (("max", "min", "sum", "mean"), (1, 17)),
    "Network": (("rank",), (1, 4)),
    "Histograms": (("rank",), (10, 19)),
    "Ordinals": (("rank",), (10, 15)),
}


@pytest.fixture(autouse=True)
def in_small_tiles(monkeypatch):
    for name, value in {"TILE_BYTES": 6000, "ROW_BYTES": 512, "HISTOGRAM_COLUMNS": 32}.items():
        monkeypatch.setattr(plans, name, value)


def drawn_array(rng, schedule, dtype_names):
    """With two long axes, which are filtered, and at times others around them."""
    before, after = rng.choice([(), (), (2,)]), rng.choice([(), (), (3,)])
    shape = (*before, rng.choice([1, 7, 30]), rng.choice([2, 45, 45, 290]), *after)
    shape = shape if schedule in ("Stages", "Network") else tuple(min(n, 70) for n in shape)
    names = ("uint8", "int8") if schedule == "Histograms" else dtype_names
    names = [x for x in names if schedule != "Ordinals" or x not in ("bool", "uint8", "int8")]
    return random_values(rng, shape, named_type(rng.choice(names))), (len(before), len(before) + 1)


def drawn_window(rng, schedule, rank, axes, is_weighted):
    shape = tuple(rng.randint(*KINDS[schedule][1]) if n in axes else 1 for n in range(rank))
    window = Window(shape, tuple(map(rng.randrange, shape)))
    if schedule != "Histograms" and len(axes) > 1 and rng.random() < 0.5:
        footprint = [True, *(rng.random() < 0.93 for _ in range(math.prod(shape) - 1))]
        window = window._replace(footprint=tuple(footprint))
    weights = tuple(float(rng.randint(-1, 2)) for _ in range(window.taps))
    return window._replace(weights=weights if is_weighted else None)


def drawn_filter(schedule, number):
    rng = random.Random(f"{schedule} {number}")
    reducer = rng.choice(KINDS[schedule][0])
    is_linear = reducer in ("sum", "mean")
    x, axes = drawn_array(rng, schedule, dtypes.NUMBERS if is_linear else dtypes.ORDERED)
    if is_linear and not dtypes.is_float(x.dtype):
        x = x % 5  # Far from where a float's sum of them would round.
    elif is_linear:
        x = np.nan_to_num(x).clip(-9, 9).astype(x.dtype)
    groups = [axes] if reducer == "rank" or rng.random() < 0.5 else [(n,) for n in axes]
    if is_linear and x.dtype.kind == "u":
        groups = groups[:1]  # A first pass that wraps would give the second huge values.
    windows = [drawn_window(rng, schedule, x.ndim, each, reducer == "sum") for each in groups]
    modes, rank = tuple(rng.choices(MODES, k=x.ndim)), rng.randrange(windows[0].taps)
    filtering = Filtering(reducer, tuple(windows), modes, 1, x.dtype, rank * (reducer == "rank"))
    return placed(rng, "filter", filtering, [x])


def drawn_median_pooling(schedule, number):
    rng = random.Random(f"pooling {schedule} {number}")
    x, axes = drawn_array(rng, schedule, dtypes.NUMBERS)
    sides = [rng.randint(9, 14) for _ in axes]
    padding = [(rng.randrange(n // 2, n), n - 1 - rng.randrange(2)) for n in sides]
    layout = "N" * axes[0] + "HW" + "C" * (x.ndim - axes[1] - 1)
    config, nodata = (
        sd.PoolConfig(sides, stride=1, padding=padding, layout=layout),
        rng.choice([None, 0, 1]),
    )
    if nodata is not None:
        x[np.random.default_rng(number).random(x.shape) < rng.choice([0.2, 0.99])] = nodata
    return placed(rng, "median_pool", Pooling("median", config, nodata), [x])


CASES = [(drawn_filter, name) for name in KINDS]
CASES += [(drawn_median_pooling, name) for name in ("Histograms", "Ordinals")]
each_case = pytest.mark.parametrize(
    ("draw", "schedule"), CASES, ids=lambda x: getattr(x, "__name__", x)
)


@each_case
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_it_agrees_with_the_reference(draw, schedule, target):
    for number in draws(60 if schedule == "Stages" else 14):
        problem = draw(schedule, number)
        (launch,) = problem.launches(target)
        assert type(launch.config.schedule).__name__ == schedule
        run_with_guarded_scratch(launch, problem.inputs + problem.outputs, target, number % 2)
        problem.check()


@each_case
@pytest.mark.slow
def test_as_neon(draw, schedule, tmp_path):
    for number in draws(3):
        problem = draw(schedule, number)
        run_as_neon(problem, tmp_path)
        problem.check()
