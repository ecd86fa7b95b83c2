import dataclasses
import itertools
import pickle

import pytest

import strida as sd
from strida.core.pool_config import geometry_of


@pytest.mark.parametrize(
    ("config", "shape", "expected"),
    [
        (sd.PoolConfig(2), (1, 3, 7), (1, 3, 3)),
        (sd.PoolConfig(2, ceil_mode=True), (1, 3, 7), (1, 3, 4)),
        (sd.PoolConfig(3, stride=2, padding=1), (0, 3, 112, 112), (0, 3, 56, 56)),
        (sd.PoolConfig(3, stride=1, dilation=(1, 2, 3)), (1, 1, 9, 9, 9), (1, 1, 7, 5, 3)),
        (sd.PoolConfig(3, stride=1, padding=(2, 0)), (1, 1, 5, 5), (1, 1, 7, 3)),
        (sd.PoolConfig(3, stride=1, padding=[(2, 0)]), (1, 1, 5, 5), (1, 1, 5, 5)),
        (sd.PoolConfig(3, stride=2, padding="same"), (1, 1, 7, 8), (1, 1, 4, 4)),
        (sd.PoolConfig((2, 4), layout="HWC"), (8, 8, 3), (4, 2, 3)),
        (sd.PoolConfig((2, 4), layout="WCH"), (8, 3, 8), (4, 3, 2)),
    ],
)
def test_output_shape(config, shape, expected):
    assert config.output_shape(shape) == expected


@pytest.mark.parametrize(
    ("padding", "expected"),
    [("valid", (0, 0)), ("same", (1, 2)), ("same_upper", (1, 2)), ("same_lower", (2, 1))],
)
def test_where_named_padding_puts_the_odd_element(padding, expected):
    (windows,) = geometry_of(sd.PoolConfig(4, stride=1, padding=padding), (1, 1, 6)).windows
    assert (windows.before, windows.after) == expected


def test_a_config_is_a_frozen_value():
    config = sd.PoolConfig([3, 2], padding=[[0, 1], 1])
    assert {config} == {sd.PoolConfig((3, 2), stride=(3, 2), padding=((0, 1), 1))}
    assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.stride = 1


def test_a_config_is_checked_when_it_is_made():
    with pytest.raises(sd.ShapeError, match="stride must be at least 1"):
        sd.PoolConfig(2, stride=0)


@pytest.mark.parametrize(
    ("sizes", "stride", "padding"),
    [
        ((112, 56, 3), 2, ((1, 0),)),
        ((162, 80, 3), 2, ((0, 0),)),
        ((13, 13, 5), 1, ((2, 2),)),
        (((55, 28), (27, 28), 3), (2, 1), ((0, 0), (1, 1))),
    ],
)
def test_infer_finds_the_usual_layers(sizes, stride, padding):
    config = sd.PoolConfig.infer(*sizes)
    assert (config.stride, config.padding) == (stride, padding)


def test_infer_from_ints_serves_any_rank():
    assert sd.PoolConfig.infer(112, 56, 3).output_shape((1, 1, 112, 112)) == (1, 1, 56, 56)


def reachable_sizes(size, window):
    found = set()
    for stride, before, after in itertools.product(range(1, 15), range(window), range(window)):
        found.add((size + before + after - window) // stride + 1)
    return found


@pytest.mark.parametrize("window", range(1, 6))
def test_infer_succeeds_exactly_when_some_geometry_gives_that_size(window):
    for size, outputs in itertools.product(range(1, 14), range(1, 19)):
        if outputs in reachable_sizes(size, window):
            config = sd.PoolConfig.infer(size, outputs, window)
            assert config.output_shape((1, 1, size)) == (1, 1, outputs)
        else:
            with pytest.raises(sd.ShapeError, match=f"turn {size} cells into {outputs}"):
                sd.PoolConfig.infer(size, outputs, window)


def test_infer_needs_sizes_of_one_rank():
    with pytest.raises(sd.ShapeError, match=r"PoolConfig\.infer: output_size \(4,\) needs one"):
        sd.PoolConfig.infer((8, 8), (4,), 2)


@pytest.mark.parametrize("size", [(), (1, 64, 112, 112)])
def test_infer_takes_the_pooled_axes_only(size):
    with pytest.raises(sd.ShapeError, match="one to three pooled axes only"):
        sd.PoolConfig.infer(size, size, 3)
