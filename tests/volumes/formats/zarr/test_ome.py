"""OME-Zarr as an input and as a result, and the attributes of plain arrays."""

from pathlib import Path

import numpy as np
import pytest
import zarr
from imagecodecs import numcodecs as image_codecs
from numpy.testing import assert_array_equal

import strida as sd
from tests.support.images import ome_of

X = np.random.default_rng(0).integers(0, 200, (7, 13, 18), np.uint8)
SPACE = [(name, "space") for name in "zyx"]


def write(path, levels, axes=SPACE, **options):
    """`levels` gives the array and the scale for each path."""
    group, datasets = zarr.open_group(path, mode="a", zarr_format=2), []
    for name, (data, scale) in levels.items():
        group.create_array(name, data=data, **options)
        datasets.append(
            {"path": name, "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    axes = [{"name": name, "type": kind} for name, kind in axes]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    return group


def levels(path):
    group = zarr.open_group(path, mode="r")
    return [group[each["path"]] for each in ome_of(path)["multiscales"][0]["datasets"]]


@pytest.mark.parametrize("kind", ["channel", "time", "wavelength"])
def test_axes_go_by_their_types(strida, kind):
    write("x.zarr", {"0": (X, [1, 1, 1])}, [("z", kind), ("row", "space"), ("column", "space")])
    strida.succeeds("pool x.zarr --window 2 -o y.npy")
    assert np.load("y.npy").shape == (7, 6, 9)
    strida.succeeds("pyramid x.zarr -o y.ome.zarr --levels 1")
    assert levels("y.ome.zarr")[1].shape == (7, 7, 9)
    assert (
        ome_of("y.ome.zarr")["multiscales"][0]["axes"] == ome_of("x.zarr")["multiscales"][0]["axes"]
    )


@pytest.mark.parametrize("name", ["cells", "original/0"])
@pytest.mark.parametrize("flags", ["", "-o y.ome.zarr"])
def test_labels_get_modes_in_the_images_shapes(strida, name, flags):
    image = write("x.zarr", {"0": (X, [1, 1, 1]), "1": (X[:, :6, :6], [1, 2, 3])})
    image.create_group("labels").attrs["labels"] = [name]
    image.create_group(f"labels/{name}")
    write(f"x.zarr/labels/{name}", {"0": (X % 3, [1, 1, 1])})
    strida.succeeds(f"pyramid x.zarr --levels 1 {flags}")
    root = "y.ome.zarr" if flags else "x.zarr"
    labels = levels(f"{root}/labels/{name}")
    assert [each.shape for each in labels] == [each.shape for each in levels(root)]
    options = {"factors": (2, 2, 2)} if flags else {"factors": (1, 2, 3), "edge": "trim"}
    assert_array_equal(labels[1], sd.downsample(X % 3, method="mode", **options))


def test_a_result_does_not_replace_labels_that_it_lacks(strida):
    write("x.ome.zarr", {"0": (X, [1, 1, 1])}).create_group("labels").attrs["labels"] = ["cells"]
    write("x.ome.zarr/labels/cells", {"0": (X % 3, [1, 1, 1])})
    np.save("x.npy", X)
    assert "would delete x.ome.zarr/labels" in strida.fails("downsample x.npy -o x.ome.zarr")
    assert "only a part of it" in strida.fails("downsample x.ome.zarr/0 -o x.ome.zarr")
    strida.succeeds("downsample x.ome.zarr -o x.ome.zarr")
    assert_array_equal(
        levels("x.ome.zarr/labels/cells")[0], sd.downsample(X % 3, (2, 2, 2), "mode")
    )


@pytest.mark.parametrize(
    ("paths", "new"),
    [
        (["s0"], "s1"),
        (["ch1/s0"], "ch1/s1"),
        (["scale0/ch0"], "scale1/ch0"),
        (["level_09"], "level_10"),
        (["ch1/full"], "ch1/1"),
        (["0/0", "1/0"], "2/0"),
    ],
)
def test_a_new_level_is_named_like_the_others(strida, paths, new):
    write("x.zarr", dict.fromkeys(paths, (X, [1, 1, 1])))
    strida.succeeds("pyramid x.zarr --levels 1")
    assert levels("x.zarr")[-1].path == new


def test_attributes_follow_the_grid(strida):
    own = {"resolution": [4, 4, 4], "offset": [8, 0, 0], "scale_factor": 0.5, "transform": {}}
    write("x.zarr", {"s0": (X, [4, 4, 4])}, attributes=own)
    strida.succeeds("pyramid x.zarr --levels 1")
    expected = {"resolution": [8, 8, 8], "offset": [8, 0, 0], "scale_factor": 0.5}
    assert levels("x.zarr")[1].attrs.asdict() == expected
    line = "pool x.zarr/s0 --layout ZYX --window 3 --stride 2 --padding 1 -o y.zarr"
    assert "attributes that describe the input's grid" in strida.succeeds_or_notes(line)
    assert (
        dict(zarr.open_array("y.zarr").attrs).items()
        >= (expected | {"offset": [6, -2, -2]}).items()
    )


@pytest.mark.parametrize(
    "options",
    [
        {"attributes": {"_FillValue": "AAAAAICHw8A="}, "dimension_names": ["y", "x"]},
        {"attributes": {"missing_value": -9999}},
        {"attributes": {"_ARRAY_DIMENSIONS": ["y", "x"]}, "zarr_format": 2, "fill_value": -9999},
    ],
)
def test_an_arrays_own_missing_value_counts(strida, options):
    zarr.create_array("x.zarr", data=np.float32([[1, -9999, -9999, -9999]] * 2), **options)
    strida.succeeds("downsample x.zarr -o y.zarr")
    assert zarr.open_array("y.zarr")[...].tolist() == [[1, -9999]]
    strida.succeeds("downsample y.zarr -o z.zarr")
    assert zarr.open_array("z.zarr")[...].tolist() == [[1]]


def test_a_lossy_codec_is_not_inherited(strida):
    image_codecs.register_codecs(verbose=False)
    write("x.zarr", {"0": (X[0], [1, 1])}, SPACE[1:], compressors=image_codecs.Jpeg(level=50))
    half = sd.downsample(levels("x.zarr")[0][...], (2, 2))
    for line in (
        "pyramid x.zarr --levels 1",
        "downsample x.zarr -o y.zarr",
        "downsample x.zarr -o y.ome.zarr",
    ):
        strida.succeeds(line)
    for result in (levels("x.zarr")[1], zarr.open_array("y.zarr"), levels("y.ome.zarr")[0]):
        assert_array_equal(result, half)


@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_result_inside_a_group_is_in_its_consolidated_metadata(strida, zarr_format):
    zarr.create_group("all.zarr", zarr_format=zarr_format).create_array("full", data=X)
    zarr.consolidate_metadata("all.zarr")
    strida.succeeds("downsample all.zarr/full -o all.zarr/half.zarr")
    assert zarr.open_consolidated("all.zarr")["half.zarr"].shape == (4, 7, 9)


def test_opening_an_input_creates_nothing_in_it(strida):
    group = write("x.zarr", {"0": (X, [1, 1, 1])})
    Path("x.zarr/0").rename("elsewhere")
    assert "cannot open the level" in strida.fails("downsample x.zarr -o y.npy")
    assert not list(group.members())


@pytest.mark.parametrize(
    ("first", "layout", "depth"), [(("z", "space"), "TYX", 7), (("t", "time"), "ZYX", 4)]
)
def test_labels_follow_an_axis_that_the_layout_renames(strida, first, layout, depth):
    axes = [first, *SPACE[1:]]
    write("x.zarr", {"0": (X, [1, 1, 1])}, axes).create_group("labels").attrs["labels"] = ["cells"]
    write("x.zarr/labels/cells", {"0": (X % 3, [1, 1, 1])}, axes)
    strida.succeeds(f"downsample x.zarr -o y.ome.zarr --layout {layout}")
    for path in ("y.ome.zarr", "y.ome.zarr/labels/cells"):
        assert levels(path)[0].shape == (depth, 7, 9)
        assert ome_of(path)["multiscales"][0]["axes"][0]["name"] == layout[0].lower()
