import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import strida as sd
from tests.support.faults import cut
from tests.support.images import levels_in

X = np.random.default_rng(0).integers(0, 50, (5, 9, 11), np.int16)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": ">i2"}, {"chunks": (2, 4, 4), "compression": "gzip"}]
)
def test_the_only_dataset_with_its_attributes(strida, options):
    with h5py.File("x.h5", "w", userblock_size=512) as file:
        dataset = file.create_dataset("scan/raw", data=X, **options)
        dataset.attrs.update(
            element_size_um=[2, 0.5, 0.5], _FillValue=7, scale_factor=0.1, note="é"
        )
    strida.succeeds("pyramid x.h5 -o y.ome.zarr --levels 1")
    data, scale, _ = levels_in("y.ome.zarr")[1]
    assert_array_equal(data, sd.downsample(X, (2, 2, 2), nodata=7))
    assert scale == [4, 1, 1]
    strida.succeeds("downsample x.h5 -o y.zarr")
    assert zarr.open_array("y.zarr").attrs.asdict() == {
        "element_size_um": [4, 1, 1], "missing_value": 7, "scale_factor": 0.1, "note": "é",
    }  # fmt: skip


def test_one_of_several_is_named_by_its_path(strida):
    with h5py.File("x.h5", "w") as file:
        file["raw"], file["more/colours"] = X, X
        for axis, name in zip(file["more/colours"].dims, "yxc", strict=True):
            axis.label = name
    assert "x.h5/more/colours, x.h5/raw" in strida.fails("downsample x.h5 -o y.npy")
    assert "no dataset 'absent'" in strida.fails("downsample x.h5/absent -o y.npy")
    strida.succeeds("downsample x.h5/more/colours -o y.npy")
    assert_array_equal(np.load("y.npy"), sd.downsample(X, (2, 2, 1)))


def test_a_cut_file_and_a_missing_part_are_refused(strida):
    with h5py.File("x.h5", "w") as file:
        file["raw"] = X
    with h5py.File("virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource("absent.h5", "raw", X.shape)
        file.create_virtual_dataset("raw", layout)
    cut("x.h5")
    assert "x.h5: it is damaged or incomplete" in strida.fails("downsample x.h5 -o y.npy")
    assert "its part absent.h5 is missing" in strida.fails("downsample virtual.h5 -o y.npy")
