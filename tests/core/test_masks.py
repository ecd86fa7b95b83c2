"""A masked array is refused wherever its mask would be lost."""

import dask.array as da
import numpy as np
import pytest

import strida as sd

MASKED = np.ma.masked_less(np.int64([[1, -1, 0, 1], [0, 1, 1, -1]]), 0)
LAZY = da.from_array(MASKED, chunks=(1, 3))
UNDECLARED = da.from_array(MASKED.data, chunks=(1, 3)).map_blocks(
    lambda block: np.ma.masked_less(block, 0) if block.min() < 0 else block,
    meta=np.empty((0, 0), np.int64),
)


class Variable:
    """As a netCDF variable, it reads itself as a masked array."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


SOURCES = {
    "NumPy": MASKED,
    "Dask": LAZY,
    "Dask, undeclared": UNDECLARED,
    "rows": list(MASKED),
    "lazy rows": (LAZY[0], LAZY[1]),
    "elements": [[1, np.ma.masked, 0, 1], np.arange(4)],
    "__array__": Variable(),
}
USES = {
    "asarray": sd.asarray,
    "conversion": lambda x: sd.asarray(x, dtype=sd.float32),
    "reduction": sd.sum,
    "operand": lambda x: sd.add(sd.ones(4), x),
    "assignment": lambda x: sd.zeros((2, 4)).assign(x),
    "take": lambda x: sd.take(sd.arange(3), x),
    "index": lambda x: sd.arange(3)[x],
    "index in a tuple": lambda x: sd.eye(3)[:, x],
    "written index": lambda x: sd.arange(3).__setitem__(x, 0),
    "pooling": lambda x: np.asarray(sd.max_pool(x, 2, layout="HW")),
    "pooling within chunks": lambda x: np.asarray(sd.max_pool(x, 1, layout="HW")),
    "downsampling": lambda x: np.asarray(sd.downsample(x, (2, 2))),
    "layer": sd.nn.relu,
    "jit": lambda x: sd.jit(sd.sum)(x),
    "captured": lambda x: sd.jit(lambda y: sd.add(y, x))(np.ones(4)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_mask_is_never_dropped(source):
    for name, use in USES.items():
        with pytest.raises(sd.DTypeError, match="would lose its mask"):
            use(SOURCES[source])
            pytest.fail(f"{name} took it")


@pytest.mark.parametrize(
    "use",
    [
        lambda x: sd.linspace(np.ma.masked, 1, 3),
        lambda x: sd.arange(0, np.ma.array(3, mask=True)),
        lambda x: np.add(x, MASKED, out=x),
        lambda x: np.add(x, 1, out=x, where=MASKED > 0),
        lambda x: np.add(x, list(MASKED)),
        lambda x: np.add.at(x, [0, 1], MASKED),
        lambda x: np.stack(list(MASKED), out=x),
        lambda x: np.copyto(x, MASKED),
    ],
)
def test_a_masked_value_never_reaches_a_tensor(use):
    x = sd.zeros((2, 4))
    with pytest.raises(sd.DTypeError, match="would lose its mask"):
        use(x)
    assert not sd.any(x)


def test_a_ufunc_keeps_the_mask_of_a_result_of_its_own():
    assert np.add(sd.ones(4), MASKED).tolist() == (MASKED + 1).tolist()


def test_lazy_pooling_refuses_before_it_computes():
    with pytest.raises(sd.DTypeError, match="would lose its mask"):
        sd.avg_pool(LAZY, 2, layout="HW")


def test_a_filled_array_is_pooled_as_the_error_advises():
    pooled = sd.min_pool(da.ma.filled(LAZY, -7), 2, layout="HW", nodata=-7)
    assert pooled.compute().tolist() == [[0, 0]]
    assert sd.sum(da.ma.filled(LAZY, 0)).item() == MASKED.sum()
